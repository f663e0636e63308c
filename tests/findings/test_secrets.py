import json
import sys
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwright.findings import Finding, Report
from trainwright.findings.text import mask_secrets

LONG = "a1" * 17
# Each secret stands between « and ».
SECRETS = rf"""
using «hf_{LONG}» and «wandb_v1_{LONG}»
'first line\n«hf_{LONG}»'
WANDB_API_KEY=«0123456789abcdef» WANDB_KEY=«0123456789abcdef» DB_PASS=«hunter2» PGPASSWORD=«pw»
https://user:«hunter2»@example.com/x
https://me@example.com:«p@ss/w#r?d:'1»@example.com:8443/a@main
http://me:«p@ss.w0rd»@127.0.0.1:80/a,http://you:«other»@localhost/b
redis://:«pw»@cache and s3://id:«wJal/K7MD+bPx»@bucket/key
{{"url":"https://u:«pw»@example.com","by":"me@example.com"}}
https://«{LONG}»@example.com/x.git and https://«{LONG}»:«x-oauth-basic»@example.com
https://b.example.com/k?X-Amz-Credential=«id%2Fs3»&X-Amz-Expires=9&X-Amz-Signature=«ab12»&x=1
/k?AWSAccessKeyId=«abcdef12»&Signature=«a%2Bb%3D»&x-amz-security-token=«Fw/o+X==»&Expires=1
https://example.com/b/o?X-Goog-Credential=«me%40p»&X-Goog-Signature=«0a1b2c»
'https://example.com/c/b?sv=2022-11-02&sp=r&sig=«a%2Fb+c%3D»'
?sp=r&amp;sig=«abc»&amp;se=1 and ?sp=r\u0026sig=«abc»\u0026se=1
https://example.com/a.jsonl?token=«abcdef»&raw=1 or ?access_token=«abcdef» or ?key=«abcdef»
AccountName=me;AccountKey=«ab/c+d==»
Authorization: Bearer «abcdef.123456»
authorization: Basic «dXNlcjpwdw==»
{{'Authorization': '«Bearer abcdef»'}}
train.py --hub_token «abcdef123456» --api-key=«abcdefg» --lr 1
['train.py', '--password', '«two words»', 'hub.token=«abcdefg»', 'lr=1']
tokenizer.kwargs.token=«abcdefgh» db.password=«p&ss(w)o,rd;1» lr=1
password='«p&ss "word" \'1»' next
--kwargs {{"use_auth_token": "«abcdefg»", "clientSecret":"«a b c d»", "eos_token": "</s>"}}
"{{\"token\": \"«abcdefg»\", \"revision\": \"main\"}}"
kwargs={{token: «abc123def»}}
password: «hunter»
os.environ["HF_TOKEN"] = "«abcdefg»"
wandb.login(key='«0123456789abcdef»')
-----BEGIN PRIVATE KEY-----«\n{LONG}\n{LONG}\n»-----END PRIVATE KEY-----
https://hooks.slack.com/services/«T0/B0/abc»
"""
ORDINARY = """
eos_token=<|endoftext|> sep_token=[SEP] mask_token="<mask>" pad_token=endoftext
tokens=123456789 max_token=1000000000 token=None token: 128001 use_auth_token=True
KeyError: 'password'
Invalid token: expired, and no credentials: Unable to locate them
from_pretrained(name, token=args.hf_token, password=os.environ["PASSWORD"])
token = kwargs.pop("token") or AddedToken(token=token)[0]
token=${oc.env:HF_TOKEN} --token $HF_TOKEN --use_auth_token --learning-rate 1
def load(token: Optional[str] = None, password: str = ""):
if token==previous: text_key=content key=lambda sig=SIGTERM
signature: forward(input_ids), and a bearer token
hf://datasets/me/set@main and abfs://container@account.example.com/x
http://example.com:8080/a@b?by=me@example.com and http://[::1]:80/a@b
ssh://git@example.com/x.git tcp://node-0:29500 me@example.com
HF_TOKEN_PATH=/home/me/token tokenizer=org/some-model task-specific-learning-rate-schedule
"""


@pytest.mark.parametrize("line", SECRETS.strip().splitlines())
def test_a_secret_is_masked_and_nothing_beside_it(line):
    pieces = line.replace("»", "«").split("«")
    expected = "***".join(pieces[::2])
    assert mask_secrets("".join(pieces)) == expected == mask_secrets(expected)


@pytest.mark.parametrize("line", ORDINARY.strip().splitlines())
def test_ordinary_text_is_not(line):
    assert mask_secrets(line) == line


@given(st.text("aZ09@:#?&=%+!$*()[]{},;'\\~-", min_size=1))
def test_a_urls_password_may_hold_anything(odd):
    masked = mask_secrets(f"cannot read https://me:x{odd}@example.com/a.jsonl: 403")
    assert masked == "cannot read https://me:***@example.com/a.jsonl: 403"


def test_what_the_process_was_given_is_masked_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "plain words/1")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:from%21a-url@db/x")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "another")
    monkeypatch.setenv("MAX_TOKEN_COUNT", "1000000")
    monkeypatch.setattr(sys, "argv", ["a", "--api-key", "from a flag", "hub.token=an override"])
    secrets = ["plain words/1", quote("plain words/1", ""), "from!a-url", "from a flag"]
    assert mask_secrets(", ".join([*secrets, "an override"])) == ", ".join(["***"] * 5)
    assert mask_secrets("another 1000000") == "another 1000000"


def test_a_report_masks_its_further_keys_and_keeps_its_own_words(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "warning")
    plan = {"https://me:pw@example.com": [{"token": "abcdefg", "eos_token": "endoftext", "n": 1}]}
    fields = json.loads(Report.of([Finding("cpu-quota", "a", "warning")], plan=plan).to_json())
    assert fields["findings"][0]["severity"] == "warning"
    assert fields["plan"] == {
        "https://me:***@example.com": [{"token": "***", "eos_token": "endoftext", "n": 1}]
    }


@pytest.mark.parametrize(
    "piece",
    [
        *("a", "-", "eyJ-", "eyJ_", "://a:", "://a:b@", "@a.", "token=", "token=<", "token='\\"),
        *("password=,", "?sig", "?token={", "bearer ", "--token ", "PRIVATE KEY-----"),
    ],
)
@pytest.mark.parametrize("start", ["", "https://a:", "token="])
def test_no_text_takes_quadratic_time(start, piece):
    """Quadratic time would be hours, and the suite's timeout would end it."""
    text = start + piece * (200_000 // len(piece))
    assert mask_secrets(f"{text}\n. token=abc123def").endswith(". token=***")
