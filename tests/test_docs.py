"""The manual's examples run, what it names exists, and it leaves out no public name."""

import dataclasses
import inspect
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import memruntime as mr
from memruntime.tools.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^((?:MEMRUNTIME_\w+=\S+ )*)memruntime (.*)$", re.MULTILINE)

# What stands for each placeholder in a line of usage.
EXAMPLES = {"D": "0", "N": "1", "S": "0", "NAME": "global", "[OPTIONS]": ""}

each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    """Each with as many newlines before it as in the page, so that a traceback shows its line."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, match.start(2)) + match[2]
        for match in FENCE.finditer(text)
        if match[1] == language
    ]


def prose(page):
    return FENCE.sub("", read(page))


def quoted(*pages):
    return [text for page in pages for text in re.findall(r"`([^`]+)`", prose(page))]


def quoted_words(*pages):
    return set(re.findall(r"\w+", " ".join(quoted(*pages))))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def command_lines():
    return [
        pytest.param(*match.groups(), id=match[0].partition("#")[0].strip())
        for page in PAGES
        for block in blocks(page, "sh")
        for match in COMMAND.finditer(block)
    ]


def arguments(usage):
    """With every optional part, and the first of any alternatives."""
    words = [EXAMPLES.get(word, word).strip("[]") for word in shlex.split(usage, comments=True)]
    words = [EXAMPLES.get(word, word).partition("|")[0] for word in words]
    return [word for word in words if word not in ("", "...")]


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "FILE.csv", "TRACE.csv":
        Path(name).write_text("id,lower,upper,size\na,0,2,1000\nb,1,3,3000\n")
    Path("script.py").write_text("import memruntime as mr\nmr.MemoryManager().zeros(4)\n")
    shutil.copy(ROOT / "tests/data/snapshot-v1.json", "SNAPSHOT.json")
    np.save("FILE.npy", np.ones((3, 5), "float32"))


@each_page
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), namespace)
    finally:
        namespace.clear()


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize(("settings", "usage"), command_lines())
def test_command_lines_run(settings, usage):
    words = arguments(usage)
    if words == ["roundtrip"]:
        words += ["--case", "tvm"]
    if words[0] == "bench":
        words.append("--list")
    environment = dict(setting.split("=", 1) for setting in settings.split())
    result = CliRunner().invoke(main, words, env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read(PAGES[0])] == []


def test_api_page_has_every_public_name(manager):
    names = set(mr.__all__)
    for kind in mr.MemoryManager, mr.Storage, mr.Tensor, mr.Stats:
        names.update(name for name in vars(kind) if not name.startswith("_"))
    names.update(field.name for field in dataclasses.fields(manager.traffic))
    assert names - quoted_words(ROOT / "docs/api.md") == set()


def test_every_parameter_of_a_manager_and_a_launch_is_named(manager):
    members = [each for name, each in vars(mr.MemoryManager).items() if name[0] != "_"]
    launch = manager.compile("kernel void k(int unused) {}").k
    functions = mr.MemoryManager, launch, mr.copy_async, *filter(inspect.isfunction, members)
    names = {name for each in functions for name in inspect.signature(each).parameters}
    assert names - {"self"} - quoted_words(*PAGES) == set()


@each_page
def test_named_source_files_exist(page):
    for name in quoted(page):
        if re.fullmatch(r"\w+/[\w/]+\.(py|cl)|tests/[\w/]+", name):
            assert (ROOT / name).exists() or (ROOT / "memruntime" / name).exists(), name


def test_architecture_page_has_exactly_the_packages():
    packages = {f"{path.parent.name}/" for path in ROOT.glob("memruntime/*/__init__.py")}
    named = {name for name in quoted(ROOT / "docs/architecture.md") if name.endswith("/")}
    assert named - {"memruntime/"} == packages


def test_changelog_starts_with_this_version():
    version = re.search(r'^version = "(.*)"$', read(ROOT / "pyproject.toml"), re.MULTILINE)[1]
    assert re.search(r"^## (.*)$", read(ROOT / "CHANGELOG.md"), re.MULTILINE)[1] == version


def test_every_public_signature_can_be_inspected():
    """An annotation that names a late import would raise there."""
    public = [getattr(mr, name) for name in mr.__all__]
    methods = [m for each in public if isinstance(each, type) for _, m in inspect.getmembers(each)]
    signatures = [inspect.signature(each) for each in public + methods if inspect.isfunction(each)]
    assert len(signatures) > 100
