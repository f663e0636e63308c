from hypothesis import given
from hypothesis import strategies as st

from trainwright.probe.switches import least_restrictive, settings, switches_for

SWITCHES = switches_for("nccl", "eth0")


def search(works):
    tried = []

    def trial(chosen):
        tried.append(tuple(settings(chosen).items()))
        return works(settings(chosen))

    found = least_restrictive(SWITCHES, trial)
    return found and settings(found), len(set(tried))


@given(st.sets(st.sampled_from(SWITCHES), min_size=1, max_size=3).map(settings))
def test_finds_exactly_what_is_needed(needed):
    strictness = {"PIX": ("PIX", "NVL")}
    found, trials = search(
        lambda env: all(env.get(k) in strictness.get(v, (v,)) for k, v in needed.items())
    )
    assert found == needed
    assert trials <= 5 * len(needed)


def test_prefers_the_milder_of_two_cures():
    found, _ = search(lambda env: env.get("NCCL_P2P_LEVEL") == "NVL" or "NCCL_P2P_DISABLE" in env)
    assert found == {"NCCL_P2P_LEVEL": "NVL"}


def test_gives_up_after_a_few_trials_when_nothing_helps():
    assert search(lambda env: False) == (None, 3)
