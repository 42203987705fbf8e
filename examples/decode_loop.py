"""Decoding with one attention layer, whose key-value cache stays where it is.

The step is recorded once. Its position is a variable, and the token never leaves the device.

python examples/decode_loop.py
"""

import numpy as np

import memruntime as mr

SOURCE = """
// Row `to` of `out` is `matrix` times row `*of` of `rows`.
kernel void project(global const float *matrix, global const float *rows, global const int *of,
                    global float *out, int to, int width) {
    int i = get_global_id(0);
    float sum = 0;
    for (int j = 0; j < width; j++) sum += matrix[i * width + j] * rows[*of * width + j];
    out[to * width + i] = sum;
}

kernel void attend(global const float *query, global const float *keys, global const float *values,
                   global float *out, int position, int width) {
    int i = get_global_id(0);
    float most = -INFINITY, total = 0, sum = 0;
    for (int t = 0; t <= position; t++) {
        float score = 0;
        for (int j = 0; j < width; j++) score += query[j] * keys[t * width + j] * rsqrt((float)width);
        float before = exp(most - fmax(most, score)), weight = exp(score - fmax(most, score));
        most = fmax(most, score);
        total = total * before + weight;
        sum = sum * before + weight * values[t * width + i];
    }
    out[i] = sum / total;
}

kernel void choose(global const float *table, global const float *x, global int *token,
                   int count, int width) {
    float best = -INFINITY;
    for (int t = 0; t < count; t++) {
        float score = 0;
        for (int j = 0; j < width; j++) score += table[t * width + j] * x[j];
        if (score > best) best = score, *token = t;
    }
}
"""


def decode(manager, table, matrices, length):
    """The tokens that follow token 0, and the cache."""
    program, (count, width) = manager.compile(SOURCE), table.shape
    table, (to_query, to_key, to_value) = manager.asarray(table), map(manager.asarray, matrices)
    keys, values = manager.zeros((length, width)), manager.zeros((length, width))

    @manager.capture(variables=["position"])
    def step(token, position):
        query, mixed, chosen = manager.empty(width), manager.empty(width), manager.empty(1, "int32")
        program.project(width, to_query, table, token, query, 0, width)
        program.project(width, to_key, table, token, keys, position, width)
        program.project(width, to_value, table, token, values, position, width)
        program.attend(width, query, keys, values, mixed, position, width)
        program.choose(1, table, mixed, chosen, count, width)
        return chosen

    tokens = [manager.zeros(1, "int32")]
    for position in range(length):
        tokens.append(step(tokens[-1], position))
    return [token.item() for token in tokens[1:]], np.stack([keys, values])


def with_numpy(table, matrices, length):
    tokens = [0]
    for _ in range(length):
        queries, keys, values = table[tokens] @ matrices.transpose(0, 2, 1)
        scores = keys @ queries[-1] / np.sqrt(table.shape[1])
        weights = np.exp(scores - scores.max())
        tokens.append(int(np.argmax(table @ (weights @ values))))
    return tokens[1:], np.stack([keys, values])


def main(manager, count=100, width=32, length=40):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((count, width), "float32")
    matrices = rng.standard_normal((3, width, width), "float32") / width**0.5
    tokens, cache = decode(manager, table, matrices, length)
    expected, expected_cache = with_numpy(table, matrices, length)
    assert tokens == expected
    np.testing.assert_allclose(cache, expected_cache, atol=1e-4)
    copied = manager.traffic.copied_bytes + manager.traffic.synced_bytes
    print(f"{tokens}\nThe tokens agree with NumPy, and {copied} bytes were copied on the device.")


if __name__ == "__main__":
    main(mr.MemoryManager())
