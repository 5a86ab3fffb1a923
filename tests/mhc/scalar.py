"""The maths of docs/mhc.md for one token, in Python's own floats and lists.

It shares no code with `slotmap.reference`, which is held against it. `narrow` rounds an activation.
"""

from math import exp, sqrt


def sigmoid(value):
    return 1 / (1 + exp(-value))


def dot(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True))


def transpose(matrix):
    return [list(column) for column in zip(*matrix, strict=True)]


def project(flat, fn, config):
    mean = dot(flat, flat) / len(flat)
    rms = sqrt(mean) + config.rms_eps if config.rms_eps_outside else sqrt(mean + config.rms_eps)
    return [dot(flat, weights) / rms for weights in fn]


def comb(logits, config):
    def clamp(value):
        if config.comb_min is not None and value < config.comb_min:
            return config.comb_min
        if config.comb_max is not None and value > config.comb_max:
            return config.comb_max
        return value

    def normalize_rows(matrix):
        return [[value / (sum(row) + config.sinkhorn_eps) for value in row] for row in matrix]

    def normalize_columns(matrix):
        return transpose(normalize_rows(transpose(matrix)))

    added = config.sinkhorn_eps if config.softmax_eps is None else config.softmax_eps
    powers = [[exp(clamp(value)) for value in row] for row in logits]
    matrix = normalize_columns([[value / sum(row) + added for value in row] for row in powers])
    for _ in range(config.sinkhorn_iters - 1):
        matrix = normalize_columns(normalize_rows(matrix))
    return transpose(matrix) if config.transpose_comb else matrix


def coefficients(residual, fn, scale, base, config, projection_input=None):
    n = len(residual)
    m = project(projection_input or [value for stream in residual for value in stream], fn, config)
    logits = [m[k] * scale[min(k // n, 2)] + base[k] for k in range(len(fn))]
    comb_logits = [logits[k : k + n] for k in range(2 * n, len(fn), n)]
    return {
        "post_mix": [
            sigmoid(logit) * config.post_multiplier + config.post_eps for logit in logits[n : 2 * n]
        ],
        "comb_mix": comb(comb_logits, config) if comb_logits else None,
        "pre_mix": [sigmoid(logit) + config.pre_eps for logit in logits[:n]],
    }


def collapse(residual, pre_mix, config, norm_weight=None, narrow=float):
    columns = transpose(residual)
    values = [narrow(c[0] if pre_mix == "first" else dot(pre_mix, c)) for c in columns]
    if norm_weight is not None:
        rms = sqrt(dot(values, values) / len(values) + config.norm_eps)
        values = [narrow(v / rms * weight) for v, weight in zip(values, norm_weight, strict=True)]
    return {"layer_input": values}


def post(x, residual, post_mix, comb_mix, narrow=float):
    n = len(residual)

    def element(j, h):
        if comb_mix is None:
            return post_mix[j] * x[h] + residual[j][h]
        return post_mix[j] * x[h] + sum(comb_mix[i][j] * residual[i][h] for i in range(n))

    return {"residual": [[narrow(element(j, h)) for h in range(len(x))] for j in range(n)]}


def pre(residual, fn, scale, base, config, pre_mix="own", norm_weight=None, projection_input=None):
    mixes = coefficients(residual, fn, scale, base, config, projection_input)
    pre_mix = mixes["pre_mix"] if pre_mix == "own" else pre_mix
    return collapse(residual, pre_mix, config, norm_weight) | mixes


def mean(residual, is_wanted, narrow=float):
    values = [narrow(sum(column) / len(column)) for column in transpose(residual)]
    return {"stream_mean": values if is_wanted else None}


def post_pre(x, residual, post_mix, comb_mix, stream_mean=False, **rest):
    new = post(x, residual, post_mix, comb_mix)
    return new | pre(**new, **rest) | mean(new["residual"], stream_mean)


def post_collapse(x, residual, post_mix, comb_mix, stream_mean=False, narrow=float, **rest):
    new = post(x, residual, post_mix, comb_mix, narrow)
    return new | collapse(**new, narrow=narrow, **rest) | mean(new["residual"], stream_mean, narrow)


def head(residual, fn, scale, base, config, norm_weight=None):
    m = project([value for stream in residual for value in stream], fn, config)
    pre_mix = [sigmoid(m[i] * scale[0] + base[i]) + config.pre_eps for i in range(len(residual))]
    return collapse(residual, pre_mix, config, norm_weight)
