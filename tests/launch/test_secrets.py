"""Plant secrets wherever a job can get them, have it spill them, and search all that is left."""

import json
import random
import stat
import string
import sys

import pytest

from tests.launch.running import cause_of, run, script
from tests.support import trainwright

SPILL = """
import json
os.environ["LOADED_TOKEN"] = os.environ["DOTENV"][::-1]
words = [*sys.argv[1:], *(os.environ[name] for name in json.loads(os.environ["NAMES"]))]
bare = [sys.argv[2], sys.argv[3].partition("=")[2], os.environ["DATABASE_URL"].split(":")[2][:-3]]
spilt = " ".join([*words, *bare])
print(spilt, words, sep="\\n")
print(spilt, file=sys.stderr)
"""
ENDS = {
    "raises": "raise ValueError(spilt)",
    "hides": "try:\n    {}[spilt]\nexcept KeyError:\n    raise OSError(repr(words)) from None",
    "exits": "sys.exit(3)",
    "runs fetched code": "exec(compile('1 / 0', sys.argv[4], 'exec'))",
}


def planted(seed):
    """The secrets, and the environment and arguments that hold them."""
    rng, secrets = random.Random(seed), []

    def secret(odd="", length=14):
        halves = ["".join(rng.choices(string.ascii_letters, k=length)) for _ in range(2)]
        secrets.extend(halves)
        return "".join(rng.sample(odd, len(odd))).join(halves)

    env = {
        "HF_TOKEN": "hf_" + secret(length=17),
        "WANDB_API_KEY": secret(),
        "DB_PASSWORD": secret(" &'\"\\"),
        "DATABASE_URL": f"postgres://me:{secret('!$%')}@db",
    }
    env |= {"NAMES": json.dumps([*env, "LOADED_TOKEN"]), "DOTENV": secret()[::-1]}
    arguments = [
        *("--api-key", secret("+/")),
        f"hub.password={secret(' ,;)')}",
        f"https://me:{secret('@/#?')}@example.com/a.py",
        f"data=https://example.com/b?X-Amz-Expires=9&X-Amz-Signature={secret()}",
        f"--eval=https://example.com/c?sv=1&sig={secret('%')}&token={secret()}",
        json.dumps({"revision": "main", "token": secret()}),
    ]
    return secrets, env, arguments


def leaks(folder, secrets):
    """The files that hold a secret, and the mode of each."""
    return {
        path.name: stat.S_IMODE(path.stat().st_mode)
        for path in folder.rglob("*")
        if path.is_file() and any(secret.encode() in path.read_bytes() for secret in secrets)
    }


@pytest.mark.parametrize(("seed", "end"), list(enumerate(ENDS)))
def test_secrets_stay_in_logs_that_only_their_owner_reads(tmp_path, seed, end):
    secrets, env, arguments = planted(seed)
    for earlier in (tmp_path / "run/rank0.log", tmp_path / "out1.txt"):
        earlier.parent.mkdir(exist_ok=True)
        earlier.write_text(secrets[0])
        earlier.chmod(0o666)
    flags = ["-n", 2, "--stdout", "out{rank}.txt", "--log-dir", "logs", "--tee", 2]
    job = script(tmp_path, SPILL + ENDS[end])
    result = run(tmp_path, *flags, "--on-failure", 'cp "$1" sent', job, *arguments, env=env)
    logs = ("rank0.log", "rank1.log", "rank0.log.previous", "out1.txt", "stderr.log")
    assert leaks(tmp_path, secrets) == dict.fromkeys(logs, 0o600)
    assert cause_of(tmp_path)["ranks"] == [0, 1]
    (evidence,) = (tmp_path / "run/evidence").glob("*.json")
    assert "https://me:***@example.com/a.py" in evidence.read_text()
    shown = [result.stderr.partition("\nerror[")[2], (tmp_path / "sent").read_text()]
    shown += [trainwright(command, tmp_path / "run").stdout for command in ("stacks", "explain")]
    assert all(shown) and not [secret for secret in secrets if secret in "".join(shown)]


def test_a_secret_that_only_a_wrapper_has_stays_out_of_the_evidence(tmp_path):
    wrapper = ["sh", "-c", 'MY_KEY=$(echo unseen | tr a-z A-Z) exec "$@"', "sh", sys.executable]
    run(tmp_path, "--", *wrapper, script(tmp_path, "{}[os.environ['MY_KEY']]"))
    assert list(leaks(tmp_path, ["UNSEEN"]).values()) == [0o600]
    assert cause_of(tmp_path)["summary"] == "the job: KeyError: '***'"
