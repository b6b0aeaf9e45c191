"""A real job prints, logs, records and raises secrets. None of them leaves it."""

import json
from contextlib import closing

from support import cli, until, warnings_in
from support.jobs import outcomes
from support.tokens import leaked, private_key, tokens
from support.webhooks import Receiver

JOB = """
import argparse, json, logging, os, sys, time, urllib.parse
import rankscope
given = json.load(open("../given.json"))
tokens, key, (named, signature, own) = given["tokens"], given["key"], given["others"]
logging.basicConfig(level="INFO")
os.environ["DB_PWD"] = own
for number, token in enumerate(tokens):
    print("using", token)
    logging.info("using %s", token, extra={"seen": [token]})
    rankscope.record(rankscope.Event("used", "WORKER", metadata={"said": token, token: 1}))
    rankscope.put_metric("uses", 1, kind="counter", attributes={"by": token})
    with rankscope.span(f"use {token}"):
        pass
for line in key:
    print("[rank0]:", line, file=sys.stderr, flush=True)
    logging.info(line)
print(argparse.Namespace(hub_token=named, pad_token="<pad>", max_tokens=4096))
print(f"Max retries exceeded with url: /bucket/x?X-Amz-Signature={signature}")
print(urllib.parse.quote(own), repr(own), flush=True)

def wait():
    while not os.path.exists("../seen"):
        time.sleep(0.05)

exec(compile("wait()", f"/{tokens[0]}/step.py", "exec"))
raise ValueError(" ".join(tokens) + "\\n".join(["", *key, f"password: {named}", own]) * 9)
"""


def test_no_export_journal_page_stack_or_webhook_holds_a_secret(job, collector):
    made, key = list(tokens().values()), private_key()
    others = ["Zq81-named-7Lw2", "5d41402abc4b2a76b9719d911017c592", "p@ss w/0rd\\9-Kx2mQ7"]
    given = {"tokens": made, "key": key, "others": others}
    (job.folder / "given.json").write_text(json.dumps(given))
    (script := job.folder / "job.py").write_text(JOB)
    with closing(Receiver().start()) as webhook:
        variables = collector.env | {"RANKSCOPE_WEBHOOK_URL": webhook.url}
        agent = job.node(script, *made, workers=1, **variables)
        stacks = until(lambda: "step.py" in (out := ask_for_stacks(agent)) and out)
        (job.folder / "seen").touch()
        assert agent.wait() == 1
        until(lambda: webhook.posts)
    page = job.folder / "report.html"
    places = {
        "stacks": stacks,
        "webhook": repr(webhook.posts),
        "console": "".join(warnings_in(agent.stderr)),
        "report": cli("report", agent.journal, "--html", page).stdout,
        "page": page.read_text(),
        "logs": cli("logs", agent.journal).stdout,
        "collector": repr([request.body for request in collector.requests]),
        "journal": repr([path.read_bytes() for path in agent.journal.rglob("*.rsj")]),
    }
    # A token's fixed start, as in `hooks.slack.com/services`, may be seen elsewhere.
    secrets = [secret[-16:] for secret in (*made, *key[1:-1], *others)] + ["9-Kx2mQ7"]
    assert len(made) >= 30 and leaked(secrets, agent.stdout + agent.stderr) == secrets
    assert {name: found for name, text in places.items() if (found := leaked(secrets, text))} == {}
    bodies = [log.body for log in collector.logs]
    assert bodies.count("using ***") == 2 * len(made)
    assert "Namespace(hub_token='***', pad_token='<pad>', max_tokens=4096)" in bodies
    assert outcomes(job.report()) == ["failed", ("failed", 0, "exception")]
    assert "raised ValueError" in webhook.posts[0][1]["text"]


def ask_for_stacks(agent):
    assert agent.process.poll() is None, agent.stderr
    return cli("stacks", agent.journal, check=False).stdout
