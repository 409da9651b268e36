"""What `SamplingParams` stores and refuses."""

import copy
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest

import samebits as sb


def test_numpy_values_are_stored_as_pythons_own():
    params = sb.SamplingParams(
        max_tokens=np.int64(5),
        min_tokens=np.int32(2),
        temperature=np.float32(0.5),
        presence_penalty=np.float16(1),
        seed=np.uint8(3),
        ignore_eos=np.True_,
        stop_token_ids=np.array([4, 5]),
        logit_bias={np.int64(7): np.float32(-2)},
    )
    stored = [params.max_tokens, params.min_tokens, params.seed, *params.stop_token_ids, *params.logit_bias]
    assert stored == [5, 2, 3, 4, 5, 7] and set(map(type, stored)) == {int}
    assert set(map(type, (params.temperature, params.presence_penalty, params.logit_bias[7]))) == {float}
    assert params.ignore_eos is True


def test_a_bias_is_frozen_and_compares_by_its_content():
    given = {9: 1, 2: -1.5}
    params, same = sb.SamplingParams(logit_bias=given), sb.SamplingParams(logit_bias={"2": -1.5, "9": 1.0})
    given[3] = 4
    assert params.logit_bias == {2: -1.5, 9: 1}
    assert (
        len({params, same, replace(params), copy.deepcopy(params), pickle.loads(pickle.dumps(params))}) == 1
    )
    assert params != replace(params, logit_bias=given)
    assert sb.SamplingParams(logit_bias={}) == sb.SamplingParams()
    with pytest.raises(TypeError):
        params.logit_bias[2] = 0


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"presence_penalty": 2.5}, "presence_penalty is 2.5; it must be a number from -2 to 2"),
        ({"frequency_penalty": float("nan")}, "frequency_penalty is nan"),
        ({"frequency_penalty": True}, "frequency_penalty is True"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"repetition_penalty": "1.1"}, "repetition_penalty is '1.1'"),
        ({"min_tokens": -1}, "min_tokens is -1"),
        ({"min_tokens": 9, "max_tokens": 8}, "at most max_tokens, which is 8"),
        ({"logit_bias": [1]}, "it must map token ids to numbers"),
        ({"logit_bias": {-1: 1}}, "has the key -1"),
        ({"logit_bias": {"the": 1}}, "has the key 'the'"),
        ({"logit_bias": {1.0: 1}}, "has the key 1.0"),
        ({"logit_bias": {1: 1, "1": 2}}, "has token 1 twice"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias of token 1 is nan"),
        ({"logit_bias": {1: -float("inf")}}, "it must be a number from -100 to 100"),
        ({"logit_bias": {t: t / 20 for t in range(1025)}}, "has 1025 different values"),
    ],
)
def test_bad_penalties_are_named(wrong, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        sb.SamplingParams(**wrong)
