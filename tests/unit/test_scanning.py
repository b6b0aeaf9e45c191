"""Secrets that are known only by their shape or their name, and the text that must stay."""

import base64
import json
import shlex
import time
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankscope._base.interpreter import exceptions
from rankscope._base.masking import secrets
from rankscope._base.masking.masker import Masker
from rankscope._instruments.tail.lines import MAX_LINE_BYTES
from rankscope._instruments.tail.stream import LineStream
from support.tokens import leaked, private_key, tokens

mask = Masker().mask
SHA1, UUID = "3f786850e387550fdab836ed7e6dc881de23001b", "1b4e28ba-2fa1-41d2-883f-0016d3cca427"
OPAQUE = "q8Zr4TmW" + "x2Lp9Vd3Kb7N"


@given(
    st.integers(0, 10**6),
    st.sampled_from(["", "is ", "x='", '"', "(", "é", "a/", "[rank0]:", "x=", "用"]),
    st.sampled_from(["", " and on", "'", '",', ")", "\n", "é"]),
)
def test_a_token_is_masked_by_its_shape_and_its_surroundings_stay(seed, before, after):
    for kind, token in tokens(seed).items():
        assert mask(before + token + after) == f"{before}***{after}", kind


@pytest.mark.parametrize("before", ["a\\n", "Bearer%20", "\x1b[31m", "loss 0.25"])
def test_a_token_is_found_after_an_escape_a_colour_or_another_ranks_text(before):
    made = [token for kind, token in tokens().items() if kind != "Azure"]  # It has no prefix.
    assert [token for token in made if leaked([token], mask(before + token))] == []


NAMED = """
api_key: @
  wandb.api_key: "@"
[rank0]: hub_token: @
{"lr": 1, "password": "@", "steps": 2}
{"body": "{\\"client_secret\\": \\"@\\"}"}
{'apiKey': '@', 'n': 1}
Namespace(lr=0.1, hub_token='@', seed=1)
Config(token='@')
login(token=b'@')
hub_token=@,
export DB_PWD=@
PGPASSWORD=@ psql
environ({'HOME': '/root', 'AWS_SECRET_ACCESS_KEY': '@'})
os.environ["HF_TOKEN"] = "@"
OPENAI_API_KEYS=['@', '@']
[('api_key', '@'), ('lr', 1)]
  wandb_api_key ................................... @
api_key          @
| api_key | @ |
│ hf_token   │ @ │
python train.py --hf-token @ --steps 5
['train.py', '--password', '@', '--lr', '1']
Authorization: Bearer @
{'Authorization': 'Basic @'}
curl -H "X-Api-Key: @" host
curl -u @ host
Cookie: @
Server=db;Uid=ann;Pwd=@;Encrypt=yes
AZURE_STORAGE_CONNECTION_STRING=@
Incorrect API key: @
Max retries exceeded with url: /bucket/x?X-Amz-Date=2026&X-Amz-Signature=@ (Caused by
GET /blob?sv=2024&sig=@&se=1
config 'db:\\n  password: @\\n  port: 1'
api_keys:⏎  - @⏎  - @⏎lr: 1
[rank1]: password: |⏎[rank1]:   @⏎[rank1]: lr: 1
api_key:⏎    desc: null⏎    value: @
{⏎  "api_keys": [⏎    "@",⏎    "@"⏎  ]⏎}
""".strip().split("\n")


@pytest.mark.parametrize("layout", NAMED)
@pytest.mark.parametrize("value", ["s3cr3t-91", OPAQUE, SHA1])
def test_a_value_is_masked_by_its_name_and_nothing_else_is(layout, value):
    layout, value = layout.replace("⏎", "\n"), f"ann:{value}" if "curl -u" in layout else value
    assert mask(layout.replace("@", value)) == layout.replace("@", "***")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("password: correct horse battery", "password: ***"),
        ("password: swordfish  # old", "password: ***  # old"),
        ("password=123456 user=ann", "password=*** user=ann"),
        ('"password": "a \\"b\\" c", "n": 1', '"password": "***", "n": 1'),
        ("token: my-secret-token", "token: ***"),
        ("api_keys:  \r\n  - s3cr3t-91 \r\n", "api_keys:  \r\n  - *** \r\n"),
        ("api_key:\xa0s3cr3t-91", "api_key:\xa0***"),
        ("password='never closed", "password='***"),
        ("\x1b[36mapi_key\x1b[0m=\x1b[35mchangeme\x1b[0m", "api_key=***"),
        (f"machine h login ann password {SHA1}", "machine h login ann password ***"),
        (f"using token {OPAQUE} now", "using token *** now"),
        (f"sent Bearer {OPAQUE}", "sent Bearer ***"),
        (f"wandb.login(key='{SHA1}')", "wandb.login(key='***')"),
        (f"+ wandb login {SHA1}", "+ wandb login ***"),
        (f"storage_key: {OPAQUE}", "storage_key: ***"),
    ],
)
def test_odd_values_and_odd_places(text, masked):
    assert mask(text) == masked


INNOCENT = f"""
pad_token: <pad>
{{'bos_token': '<s>', 'eos_token': '<|endoftext|>', 'image_token': '<image_1>'}}
max_tokens: 4096 tokens: 1.2M tokens=12345/s time_per_token: 12.31ms tokens/s: 1e5
tokenizer: gpt2
tokens: ['▁the', 'Ġworld', '##ing'] token: Hello next_token=tensor([[50256]])
token_type: sentencepiece_bpe
hub_token=<HUB_TOKEN>, use_auth_token=True, api_key=None, password='', secret: null
api_key: ${{oc.env:OPENAI_API_KEY}}
  num_key_value_heads ............................. 8
commit {SHA1} sha256:{SHA1}{SHA1[:24]} run {UUID}
cache_key: {SHA1} key={SHA1} key: {UUID} signature: {SHA1} shard_key: {SHA1} model_key={UUID}
Missing key(s) in state_dict: "model.layers.0.self_attn.k_proj.weight"
key: model.layers.10.mlp.experts.7.w1.weight metric_key=eval_f1 KeyError: 'input_ids'
Added key: store_based_barrier_key:1 to store for rank: 0
token_file: /home/ann/.cache/huggingface/token
private_key: /etc/ssl/private/node.pem PWD=/home/Ann/My-Run2 OLDPWD=/tmp
/runs/rlhf_{SHA1}/task-{SHA1}/hf_{SHA1}/sk-learn-is-a-library-of-its-own
    client = Client(api_key=args.api_key, token=token, password=os.environ["DB_PASSWORD"])
def login(token: str, password: Optional[str] = None):
cannot write /run/secrets/db_password: No space left on device
failed to fetch the secret: Connection closed by peer
InvalidPassword: authentication failed
Authorization: failed for this user
forward pass: 12.3ms, backward pass: 20.1ms
usage: train.py --token --password --api-key
['api_key', 'password', 'token']
sequence MKAKIAGLLASIAVLGHAKIAEELRKKGYEV ACCAGTTGACCATGGTACCA
secret:⏎  name: registry-login⏎  optional: true
""".strip().split("\n")


@pytest.mark.parametrize("text", INNOCENT)
def test_innocent_text_stays(text):
    assert mask(text := text.replace("⏎", "\n")) == text


@given(st.text("aZ9 '\"\\/+&=%@é$", min_size=4, max_size=20).map("Zq9-{}-7xKp2".format))
def test_a_known_secret_is_masked_however_it_is_quoted(secret):
    secrets.learn([secret])
    for spell in (quote, quote_plus, repr, json.dumps, lambda text: repr(text.encode())):
        assert mask(spell(secret)).strip("b'\"") == "***"
    assert "Zq9" not in mask(repr(f"'\"{secret}")) + mask(quote(secret, safe=""))
    for user in ("", "a", "an"):
        assert "***" in mask(base64.b64encode(f"{user}:{secret}".encode()).decode())


def test_a_traced_command_gives_its_secrets_whole():
    password = "two words;and 'more'"
    line = "+ " + shlex.join(["export", f"DB_PASSWORD={password}", "SORT_KEY=length"])
    assert password in set(secrets.in_trace(line)) and "length" not in set(secrets.in_trace(line))


def exported(captured, *chunks):
    """None stands for a pause that is long enough for an unfinished line to go out."""
    stream = LineStream({})
    for chunk in chunks:
        stream._flush_line(final=False) if chunk is None else stream.feed(chunk.encode(), 1)
    stream.end()
    return "\n".join(log.body for log in captured.logs)


@pytest.mark.parametrize("prefix", ["", "[rank0]: ", "2026-01-01 10:00:00 INFO ", "[default0]:"])
@pytest.mark.parametrize(("kind", "size"), [("RSA ", 400), ("", 195), ("OPENSSH ", 393)])
def test_a_private_key_is_masked_line_by_line(captured, prefix, kind, size):
    begin, *body, end = private_key(size, kind, size)
    lines = [begin, *body[:2], "step 5 loss 0.25", *body[2:], end, "Done", f"commit {SHA1}"]
    expected = [prefix + ("***" if line in body else line) for line in lines]
    assert exported(captured, *(f"{prefix}{line}\n" for line in lines)) == "\n".join(expected)


@pytest.mark.parametrize("spell", [str, repr, json.dumps, lambda key: key.replace("\n", " ")])
def test_a_private_key_is_masked_within_one_text(spell):
    key = private_key()
    assert leaked(key[1:-1], mask(spell("\n".join(key)))) == []


def test_a_token_just_after_a_private_key_is_masked_whole(captured):
    made = list(tokens().values())
    text = "\n".join([*private_key(), " ".join(made), ""])
    assert leaked(made, mask(text) + exported(captured, text)) == []


@pytest.mark.parametrize("pause", [[], [None]])
@pytest.mark.parametrize("cut", [3, 9, 20, 33])
def test_a_secret_that_arrives_in_two_parts_is_masked(captured, pause, cut):
    secrets.learn([known := OPAQUE * 2])
    made = [tokens()["GitHub"], known]
    chunks = [part for each in made for part in (f"is {each[:cut]}", *pause, f"{each[cut:]}\n")]
    text = exported(captured, *chunks, "password: ", *pause, "hunter22\n", "the end\n")
    assert leaked([*made, "hunter22"], text, 6) == [] and text.endswith("\nthe end")


def test_a_cut_leaves_no_half_of_a_secret(captured):
    token = tokens()["GitHub"]
    line = exported(captured, f"{' ' * (MAX_LINE_BYTES - 25)}{token}\n")
    message = exceptions.message(ValueError(f"{' ' * 2005}{token}{' ' * 9000}{token}{' ' * 2005}"))
    assert "cut" in line and "cut" in message and leaked([token], line + mask(message)) == []


HOSTILE = [
    *("token=", "token: a ", 'password="', "password: a ", "key", "key ", "key=a1", "api_key=['"),
    *("--token ", "?sig=", 'token=\\"\\', "secret_a_", "bearer a", "cookie: ", "auth: basic "),
    *("eyJ", "-eyJ", "hf_", "hf_0", "sk-", "-AKIA", "nvapi-", "SG.", "://", "://a:", "curl -u a"),
    *("a", "A", "1", " ", "\\", "\x1b[", "\x1b]", "a1Q~", "a_", "a:\n", "password:\n "),
    private_key()[0],
]


@pytest.mark.parametrize("unit", HOSTILE)
def test_the_work_on_a_hostile_line_grows_no_faster_than_its_length(unit):
    def cost(size):
        costs = []
        for start in ("", "token=", "password: a", f"{private_key()[0]}\npassword:\n "):
            text, began = start + unit * (size // len(unit)), time.thread_time()
            mask(text)
            costs.append(time.thread_time() - began)
        return sum(costs)

    # Sixteen times the text would be 256 times the work, if it were quadratic.
    assert any(cost(2**16) < 64 * cost(2**12) for _ in range(3))
