import re
import runpy


def test_loopy_runs_on_the_pool(request, capsys, manager):
    example = request.config.rootpath / "examples" / "loopy_client.py"
    runpy.run_path(str(example), run_name="__main__")
    allocations, from_driver, live = map(int, re.findall(r"\d+", capsys.readouterr().out))
    assert allocations == 150  # an input, a temporary and a result at each of 50 calls
    in_parts = manager.allocator().device.memory.sub_buffers.may_be_lent
    assert from_driver <= (5 if in_parts else allocations // 2)  # or else a buffer each
    assert live == 0
