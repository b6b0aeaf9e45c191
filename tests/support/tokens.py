"""Made-up secrets. They are put together here so that no scanner finds one in the repository."""

import base64
import random
import string
import textwrap

_ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "l": string.ascii_letters,
    "U": string.ascii_uppercase + "234567",
    "h": "0123456789abcdef",
    "d": string.digits,
    "w": string.ascii_letters + string.digits + "_-",
    "b": string.ascii_letters + string.digits + "+/",
}
# Fixed text, and pairs of an alphabet and a length.
_RECIPES = {
    "Hugging Face": ["hf_", ("l", 34)],
    "Hugging Face organization": ["api_org_", ("l", 34)],
    "OpenAI": ["sk-", ("a", 20), "T3Blb", "kFJ", ("a", 20)],
    "OpenAI project": ["sk-proj-", ("w", 74), "T3Blb", "kFJ", ("w", 74)],
    "Anthropic": ["sk-ant-", "api03-", ("w", 93), "AA"],
    "Perplexity": ["pplx-", ("a", 48)],
    "Groq": ["gsk_", ("a", 52)],
    "Replicate": ["r8_", ("a", 37)],
    "NVIDIA": ["nvapi-", ("w", 64)],
    "Databricks": ["dapi", ("h", 32)],
    "AWS": ["AKIA", ("U", 16)],
    "AWS session": ["ASIA", ("U", 16)],
    "AWS Bedrock": ["ABSK", ("b", 120)],
    "Google": ["AIza", ("w", 35)],
    "Google OAuth": ["ya29.", ("w", 100)],
    "Azure": [("a", 3), "8Q", "~", ("a", 34)],
    "Alibaba": ["LTAI", ("a", 20)],
    "DigitalOcean": ["dop_v1_", ("h", 64)],
    "OpenShift": ["sha256~", ("w", 43)],
    "Pulumi": ["pul-", ("h", 40)],
    "GitHub": ["ghp_", ("a", 36)],
    "GitHub app": ["ghs_", ("a", 36)],
    "GitHub fine-grained": ["github_pat_", ("a", 22), "_", ("a", 59)],
    "GitLab": ["glpat-", ("w", 20)],
    "GitLab runner": ["glrt-", ("w", 20)],
    "npm": ["npm_", ("a", 36)],
    "PyPI": ["pypi-", "AgEIcHlw", "aS5vcmc", ("w", 70)],
    "Docker Hub": ["dckr_pat_", ("w", 27)],
    "Artifactory": ["AKCp", ("a", 69)],
    "Vault": ["hvs.", ("w", 95)],
    "Doppler": ["dp.pt.", ("a", 43)],
    "age": ["AGE-SECRET-", "KEY-1", ("U", 58)],
    "Grafana": ["glsa_", ("a", 32), "_", ("h", 8)],
    "Sentry": ["sntryu_", ("h", 64)],
    "Slack": ["xoxb-", ("d", 12), "-", ("d", 12), "-", ("a", 24)],
    "Slack webhook": ["hooks.slack.com/", "services/T", ("U", 8), "/B", ("U", 10), "/", ("a", 24)],
    "SendGrid": ["SG.", ("w", 22), ".", ("w", 43)],
    "Twilio": ["SK", ("h", 32)],
    "Stripe": ["sk_", "live_", ("a", 24)],
    "Shopify": ["shpat_", ("h", 32)],
    "JWT": ["eyJ", ("w", 33), ".eyJ", ("w", 60), ".", ("w", 43)],
}


def tokens(seed=0):
    """One of each kind."""
    draw = random.Random(seed).choices

    def piece(part):
        return part if isinstance(part, str) else "".join(draw(_ALPHABETS[part[0]], k=part[1]))

    return {kind: "".join(map(piece, recipe)) for kind, recipe in _RECIPES.items()}


def private_key(seed=0, kind="RSA ", size=400):
    """Its lines, from BEGIN to END."""
    body = textwrap.wrap(base64.b64encode(random.Random(seed).randbytes(size)).decode(), 64)
    begin, end = (f"-----{edge} {kind}PRIVATE " + "KEY-----" for edge in ("BEGIN", "END"))
    return [begin, *body, end]


def leaked(secrets, text, length=12):
    """Those of which a piece is in the text."""
    pieces = {
        secret: [secret[at : at + length] for at in range(max(len(secret) - length, 0) + 1)]
        for secret in secrets
    }
    return [secret for secret in secrets if any(piece in text for piece in pieces[secret])]
