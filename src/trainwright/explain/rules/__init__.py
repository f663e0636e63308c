"""The known messages. Where several rules match one error, the first in `RULES` is its reading."""

from trainwright.explain.rules import (
    fabric,
    files,
    general,
    guesses,
    install,
    launch,
    limits,
    ranks,
    symptoms,
)

RULES = (
    *general.NOISE,
    *limits.RULES,
    *fabric.RULES,
    *launch.RULES,
    *install.RULES,
    *ranks.RULES,
    *files.RULES,
    *ranks.AFTERMATH,
    *symptoms.RULES,
    *general.COMMON,
    *general.MISTAKES,
    *guesses.RULES,
)
