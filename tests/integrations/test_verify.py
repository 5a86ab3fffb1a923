"""What `SLOTMAP_VERIFY=1` compares, counts and stops for."""

import logging

import pytest
import torch

from slotmap.integrations._patching import Around, Used, do_nothing
from slotmap.integrations._verify import Mismatch, Verifier

X = torch.arange(1.0, 13).view(3, 4)


def theirs(x, *, bias=0):
    return x.mul_(2) + bias, x.bfloat16()


@pytest.fixture
def verifier():
    return Verifier("Toy", logging.getLogger("toy"))


def checked(verifier, ours, original=theirs):
    wrapper = verifier.checking({"toy": {"f": ours}})["toy"]["f"].wrapper
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


def off_by(factor, result=0, token=1):
    def ours(x, *, bias=0):
        results = theirs(x, bias=bias)
        results[result][token] *= factor
        return results

    return ours


def test_it_counts_the_calls_of_a_step_alone_and_returns_ours(verifier, caplog):
    call = checked(verifier, off_by(1.001))
    call(X.clone())
    with verifier.step():
        results = [call(X.clone(), bias=torch.ones(4)) for _ in range(2)]
    call(X.clone())
    verifier.report()
    assert results[0][0][1, 0].item() == pytest.approx(11 * 1.001)
    assert caplog.messages == [
        "slotmap agrees with Toy in 2 calls of real requests (f 2). "
        "The worst error is 1.0e-03 in a mix and 0.0e+00 in an activation."
    ]


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        (off_by(1.05), r"result 0 is off by 5\.0e-02 in token 1"),
        (off_by(1.05, result=1, token=2), r"result 1 is off by .* in token 2"),
        (off_by(float("nan")), "result 0 is off by inf"),
        (lambda x: (2 * x[:, :2], x), r"result 0 is \[3, 2\] of torch.float32 for \[3, 4\]"),
    ],
)
def test_a_difference_stops_the_step_at_its_end(ours, message, verifier, caplog):
    ended = False
    with pytest.raises(Mismatch, match=f"differs from Toy in f: {message}"), verifier.step():
        checked(verifier, ours)(X.clone())
        ended = True
    verifier.report()
    assert ended and not caplog.messages


def test_padding_is_ignored(verifier, caplog):
    verifier.padding = lambda: torch.tensor([False, True, False])
    garbage = X.clone()
    garbage[2] = float("nan")
    with verifier.step():
        checked(verifier, off_by(7))(garbage)
    assert "0.0e+00 in a mix" in caplog.text


def test_their_function_reaches_none_of_ours(verifier):
    """Or both sides would share a fault of ours."""
    inner = checked(verifier, off_by(2))
    with pytest.raises(Mismatch), verifier.step():
        checked(verifier, off_by(2), lambda x: inner(x))(X.clone())
    assert verifier._calls["f"] == 1


def test_ours_may_leave_out_self(verifier, caplog):
    with verifier.step():
        checked(verifier, lambda x: 2 * x, lambda self, x: self * x)(2, X)
    assert "in 1 calls" in caplog.text


def test_the_engines_kernels_keep_their_warm_ups(verifier):
    rows = {"wrapped": Around(theirs), "used": Used()}
    assert verifier.checking({"toy": rows | {"warm_up": do_nothing}}) == {"toy": rows}


def test_a_wrapper_with_a_view_is_compared_unless_it_hands_the_call_back(verifier):
    calls = []

    def original(x, factor=2):
        calls.append(x)
        return {"x": factor * x}

    def wrapper(original, x, factor=2):
        return {"x": 2 * x} if len(x) > 1 else original(x, factor)

    verifier.views = {"f": lambda results, x, factor: (results["x"] / factor,)}
    call = checked(verifier, Around(wrapper), original)
    with verifier.step():
        call(X), call(X[:1], 3)
    assert (len(calls), verifier._calls["f"]) == (2, 1)
    with pytest.raises(Mismatch, match="f: result 0 is off"), verifier.step():
        call(X, factor=3)
