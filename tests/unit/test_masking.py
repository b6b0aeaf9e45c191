"""What is a secret, and what is not."""

import json
import re
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace

import rankscope
from rankscope._base.masking import secrets
from rankscope._base.masking.masker import Masker
from rankscope._diagnosis.signatures import SIGNATURES
from rankscope._diagnosis.verdict import decide
from rankscope._model import codec
from rankscope._model.evidence import Evidence, Rank
from support import corpus
from support.tokens import leaked, tokens


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("WANDB_API_KEY", "0123456789abcdef", True),
        ("HF_TOKEN", "hf_abcdefgh", True),
        ("AWS_SECRET_ACCESS_KEY", "wJalr/K7MDENG", True),
        ("DB_PASSWORD", "swordfish", True),
        ("SIGNING_KEY", "q8Zr4TmW", True),
        ("SLACK_WEBHOOK_URL", "https://hooks.example/T1/B2", True),
        ("DB_PWD", "swordfish", True),
        ("HF_TOKENS", "hf_abcdefgh", True),
        ("OPENAI_API_KEYS", "k3y-1a2b", True),
        ("DB_CONNECTION_STRING", "host:5432/q8Zr4TmW", True),
        ("PWD", "relative-0f", False),
        ("OLDPWD", "/No/Such-0f", False),
        ("MAX_TOKENS", "1.5B/step", False),
        ("SORT_KEYS", "length,id", False),
        ("SORT_KEY", "status", False),
        ("METRIC_KEY", "val_loss", False),
        ("CACHE_KEY", "train-split-2", False),
        ("MAX_TOKEN", "100000", False),
        ("TOKEN_BUDGET", "1.5e10", False),
        ("USE_AUTH_TOKEN", "enabled", False),
        ("START_TOKEN", "<|im_start|>", False),
        ("TOKENIZERS_PARALLELISM", "disabled", False),
        ("HF_TOKEN_PATH", "~/.cache/token", False),
        ("A_SECRET", "job.rank", False),
    ],
)
def test_a_variable_is_judged_by_its_name_and_its_value(name, value, is_secret):
    assert list(secrets.in_variable(name, value)) == [value] * is_secret


@pytest.mark.parametrize(
    "arguments",
    [
        ["--hf-token", "s3cr3t-9"],
        ["--api_key=s3cr3t-9"],
        ["--hubToken", "s3cr3t-9"],
        ["+wandb.api_key=s3cr3t-9"],
        ["--config", '{"lr": 1, "api_key": "s3cr3t-9"}'],
        ["-c", "HF_TOKEN=s3cr3t-9 python train.py"],
        ["-c", "python train.py --token 's3cr3t-9' --steps 5"],
    ],
)
def test_a_secret_on_the_command_line_is_found_however_it_is_given(arguments):
    assert set(secrets.in_arguments(["train.py", *arguments])) == {"s3cr3t-9"}
    assert "s3cr3t" not in Masker().command(arguments)


def test_ordinary_options_are_no_secrets():
    arguments = "--max-tokens 100000 --sort-key length --pad-token <pad> --use-auth-token --lr 1e-4"
    assert list(secrets.in_arguments(arguments.split())) == []


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"url": "http://host:8080", "by": "ann@example.org"}, separators=(",", ":")),
        "{'url':'http://host','by':'ann@example.org'}",
        "http://host:80,ann@example.org",
        "http://host|ann@example.org",
        "ssh://git@example.org/repo",
    ],
)
def test_a_url_and_a_later_address_are_left_alone(text):
    assert Masker().mask(text) == text


@pytest.mark.parametrize(
    "login", ["ann:p@ss,w0rd!", ":hunter2", "ann@corp:1234", "ghp_" + "x" * 30]
)
def test_a_login_in_a_url_is_masked(login):
    assert Masker().mask(f"see https://{login}@host/x") == "see https://***@host/x"


def test_a_password_that_is_a_word_is_masked_only_as_a_whole_word():
    secrets.learn(secrets.in_variable("DB_PASSWORD", "master"))
    assert Masker().mask("master, mastered") == "***, mastered"


def test_a_secret_that_replaces_another_or_was_seen_before_is_masked(captured, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "first-1111")
    rankscope.record(rankscope.Event("second-2222", "WORKER"))
    monkeypatch.setenv("HF_TOKEN", "second-2222")
    rankscope.record(rankscope.Event("second-2222", "WORKER"))
    assert [event.event_name for event in captured.events] == ["second-2222", "***"]


def test_names_that_differ_only_in_a_masked_part_stay_apart(captured):
    secrets.learn(["first-1111", "second-2222"])
    for value, secret in enumerate(["first-1111", "second-2222"], 1):
        rankscope.put_metric(f"read/{secret}_total", value)
        rankscope.put_metric("seen", value, kind="counter", attributes={"by": secret})
        rankscope.prof(abs, name=f"load {secret}")(1)
    rankscope.put_metric("read/first-1111_total", 10)
    counters = [m.value for m in captured.metrics if m.kind == "counter"]
    assert sorted(counters) == [1, 1, 1, 2, 2, 11]
    assert "-1111" not in repr(captured.metrics) and "-2222" not in repr(captured.metrics)


def test_each_secret_of_a_list_or_a_connection_string_is_masked_alone():
    secrets.learn(secrets.in_variable("HF_TOKENS", "first-1111,second-2222"))
    secrets.learn(secrets.in_variable("DB_CONNECTION_STRING", "Server=db;Password=third-3333"))
    assert Masker().mask("second-2222 third-3333 Server=db") == "*** *** Server=db"


def test_a_field_is_masked_by_its_name_in_events_spans_and_labels(captured):
    fields = {"api_key": "first-1111", "pad_token": "<pad>", "said": tokens()["GitHub"]}
    nested = {"db": {"password": "pw1"}, "hub_tokens": ["second-2222"]}
    rankscope.record(rankscope.Event("e", "WORKER", metadata=fields | nested))
    with rankscope.span("s"):
        trace.get_current_span().set_attributes(fields)
    rankscope.put_metric("seen", 1, kind="counter", attributes=fields)
    [counter] = [metric for metric in captured.metrics if metric.name == "seen"]
    [span] = [each for each in captured.spans if each.name == "s"]
    for item in (captured.events[0], span, counter):
        assert [item.attributes[name][:3] for name in fields] == ["***", "<pa", "***"]
    found = captured.events[0].attributes
    assert (found["db"], found["hub_tokens"]) == ({"password": "***"}, ["***"])


def test_evidence_is_masked_under_any_key():
    secrets.learn(["swordfish"])
    token = tokens()["GitHub"]
    masker = Masker([re.compile(r"ticket-\d+")])
    evidence = {"new": [{"deeper": (f"a {token}", "swordfish", "ticket-7")}], token: {"op": token}}
    masked = masker.mask_data(evidence)
    assert masked["new"] == [{"deeper": ["a ***", "***", "***"]}]
    assert leaked([token], repr(masked)) == []


def test_no_verdict_changes_even_if_our_own_words_are_passwords():
    words = "uncaught handled thread running stopped exited finished failed library frames errors"
    secrets.learn([*words.split(), "in_flight", "lost_peer", "timed_out", "broadcast", "memory"])
    masker = Masker([re.compile(r"gloo:\d|^call$|^send$|^all_reduce$")])
    masker.spared = [phrase for each in SIGNATURES for phrase in each.phrases]

    def verdict(ranks):
        ranks = codec.from_plain(list[Rank], ranks)
        found = decide(Evidence(ranks, len(ranks), hang_timeout=corpus.HANG_TIMEOUT_S, final=True))
        return found.status, [(f.kind, f.ranks, f.certain, f.category) for f in found.findings]

    for name, stored in corpus.stored().items():
        assert verdict(masker.mask_data(stored["ranks"])) == verdict(stored["ranks"]), name


@given(st.text(), st.text(string.ascii_letters + string.digits, min_size=4), st.text())
def test_a_known_secret_never_survives_and_a_patterns_flags_hold(before, tail, after):
    secrets.learn([secret := f"Zq9{tail}"])
    masked = Masker([re.compile("TICKET", re.IGNORECASE)]).mask(f"{before}{secret} ticket{after}")
    assert secret not in masked and "ticket" not in masked
