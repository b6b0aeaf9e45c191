"""Finding tokens by their issuer's prefix. Most formats are from gitleaks' default rules."""

import functools
import re
import string
from collections.abc import Iterator

from rankscope._base.masking.scanning import SAME_DIGITS, Extent

MIN_LENGTH = 20

_HEX, _ALNUM, _BASE64, _URL_SAFE = "[0-9a-fA-F]", "[A-Za-z0-9]", "[A-Za-z0-9+/=]", "[A-Za-z0-9_-]"
_END = f"(?!{_ALNUM})"
# Without these, `hf_` before a commit id, or `sk-` before some words, would pass for a token.
_NOT_HEX, _NOT_WORDS = f"(?![0-9a-f]+{_END})", "(?=[a-z_-]{0,40}[A-Z0-9])"

# Each key lists prefixes, and its value matches the rest of the token. To keep scans linear, no
# expression may read far and then fail.
_FORMATS = {
    # Models and data
    "hf_ api_org_": f"{_NOT_HEX}{_ALNUM}{{30,}}",  # Hugging Face
    "hf_oauth_ hf_jwt_": "[A-Za-z0-9_.-]{30,}",
    "sk-": f"{_ALNUM}{{20,}}{_URL_SAFE}*",  # OpenAI, and the many services that copy it
    "sk-proj- sk-svcacct- sk-admin- sk-None- sk-ant- sk-or- sk-lf-": f"{_URL_SAFE}{{20,}}",
    "pplx- xai- gsk_ r8_": f"{_ALNUM}{{32,}}",  # Perplexity, xAI, Groq, Replicate
    "nvapi- wandb_v1_ lsv2_pt_ lsv2_sk_ pcsk_": f"{_NOT_WORDS}{_URL_SAFE}{{32,}}",
    "dapi": rf"{_HEX}{{32,}}(?:-\d)?",  # Databricks
    "pnu_": f"{_ALNUM}{{36,}}",  # Prefect
    # Clouds
    "AKIA ASIA ABIA A3T": f"[A-Z0-9]{{16,17}}{_END}",  # AWS
    "ABSK bedrock-api-key-": f"{_BASE64}{{28,}}",
    "AIza": f"{_URL_SAFE}{{35,}}",  # Google
    "ya29. GOCSPX-": "[A-Za-z0-9_.-]{24,}",
    "LTAI": f"{_ALNUM}{{20}}{_END}",  # Alibaba
    "doo_v1_ dop_v1_ dor_v1_": f"{_HEX}{{64,}}",  # DigitalOcean
    "fo1_ sha256~ tk-us-": f"{_URL_SAFE}{{43,}}",  # Fly.io, OpenShift, Scalingo
    "fm1a_ fm1r_ fm2_": f"{_BASE64}{{100,}}",
    "HRKU-": f"{_URL_SAFE}{{36,}}",  # Heroku
    "v1.0-": f"{_HEX}{{24}}-{_HEX}{{100,}}",  # Cloudflare
    "pscale_tkn_ pscale_oauth_ pscale_pw_": "[A-Za-z0-9_.=-]{32,}",  # PlanetScale
    "pul-": f"{_HEX}{{40,}}",  # Pulumi
    "ico-": f"{_ALNUM}{{32}}{_END}",  # Infracost
    ".atlasv1.": "[A-Za-z0-9_=-]{60,}",  # Terraform
    # Code and packages
    "ghp_ gho_ ghu_ ghs_ ghr_": f"{_ALNUM}{{30,}}",  # GitHub
    "github_pat_": "[A-Za-z0-9_]{36,}",
    "glpat- gldt- glft- glffct- glimt- glagent- gloas- glptt- glrt- glsoat- glcbt- GR1348941": (
        rf"{_URL_SAFE}{{20,}}(?:\.[a-z0-9]{{2,9}}){{0,2}}"  # GitLab
    ),
    "npm_ rubygems_ CLOJARS_": f"{_ALNUM}{{36,}}",
    "pypi-Ag": f"{_URL_SAFE}{{50,}}",
    "dckr_pat_ dckr_oat_": f"{_URL_SAFE}{{24,}}",  # Docker Hub
    "AKCp cmVmd": f"{_ALNUM}{{59,}}",  # Artifactory
    "sgp_": "[A-Za-z0-9_]{40,}",  # Sourcegraph
    "API-": f"[A-Z0-9]{{26,32}}{_END}",  # Octopus
    "PMAK-": f"{_HEX}{{24}}-{_HEX}{{34,}}",  # Postman
    # Stores of secrets
    "hvs. hvb.": f"{_URL_SAFE}{{24,}}",  # Vault
    "dp.pt. dp.sa. dp.ct.": f"{_ALNUM}{{40,}}",  # Doppler
    "ops_eyJ": f"{_BASE64}{{100,}}",  # 1Password
    "A3-": "[A-Z0-9]{6}(?:-[A-Z0-9]{5,11}){4,5}",
    "AGE-SECRET-KEY-": "[A-Z0-9]{50,}",
    # Monitoring
    "glc_ eyJrIjoi": f"{_BASE64}{{32,}}",  # Grafana
    "glsa_": f"{_ALNUM}{{32}}_{_HEX}{{8}}",
    "sntrys_ sntryu_": "[A-Za-z0-9+/=_]{60,}",  # Sentry
    "dt0c01.": rf"{_ALNUM}{{24}}\.{_ALNUM}{{64,}}",  # Dynatrace
    # Chat, mail and documents
    "xoxa- xoxb- xoxe- xoxo- xoxp- xoxr- xoxs- xapp-": "[A-Za-z0-9-]{15,}",  # Slack
    "hooks.slack.com/ discord.com/api/webhooks/ webhook.office.com/": "[A-Za-z0-9_/@+-]{30,}",
    "SG.": rf"{_URL_SAFE}{{20,24}}\.{_URL_SAFE}{{39,}}|[A-Za-z0-9_.=-]{{66}}{_END}",  # SendGrid
    "xkeysib-": "[A-Za-z0-9-]{64,}",  # Brevo
    "SK": f"{_HEX}{{32}}{_END}",  # Twilio
    "lin_api_ ntn_ rdme_": f"{_ALNUM}{{40,}}",  # Linear, Notion, ReadMe
    "ATATT3": "[A-Za-z0-9_=-]{100,}",  # Atlassian
    "p8e-": f"{_ALNUM}{{32,}}",  # Adobe
    "fio-u-": "[A-Za-z0-9_=-]{64,}",  # Frame.io
    "EAAM EAAC": f"{_ALNUM}{{100,}}",  # Facebook
    # Payments and shipping
    "sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ rk_prod_": f"{_ALNUM}{{12,}}",  # Stripe
    "shpat_ shpca_ shppa_ shpss_ shippo_live_ shippo_test_": f"{_HEX}{{32,}}",  # Shopify, Shippo
    "sq0atp- sq0csp- duffel_live_ duffel_test_": "[A-Za-z0-9_=-]{22,}",  # Square, Duffel
    "EZAK EZTK": f"{_ALNUM}{{54}}{_END}",  # EasyPost
    # A JSON Web Token
    "eyJ": rf"{_URL_SAFE}{{8,512}}\.{_URL_SAFE}{{2,}}(?:\.{_URL_SAFE}*)*",
}
_BODIES = {prefix: body for prefixes, body in _FORMATS.items() for prefix in prefixes.split()}

_IN_TOKENS = (string.ascii_letters + string.digits + "_-.+/=~").encode()
_MARK_RUNS = bytes(b"x "[byte not in _IN_TOKENS] for byte in range(256))
_LONG_RUN = b"x" * MIN_LENGTH
# After a letter, a prefix is only the end of a word, as in `task-`. An escape such as `\n` does not
# count as a letter.
_ESCAPE = r"(?:\\[nrt]|%[0-9A-F]{2})\Z"
_MAX_CACHED_LENGTH = 256


@functools.cache
def _prefixes(same_digits: bool = False) -> re.Pattern[str]:
    """Match the longest prefix. Grouping them by first letter makes `re` several times faster."""
    groups: dict[str, list[str]] = {}
    for prefix in sorted(_BODIES, key=len, reverse=True):
        rest = prefix[1:].translate(SAME_DIGITS) if same_digits else prefix[1:]
        groups.setdefault(re.escape(prefix[0]), []).append(re.escape(rest))
    return re.compile("|".join(f"{first}(?:{'|'.join(rest)})" for first, rest in groups.items()))


@functools.lru_cache(1024)
def _may_have_prefix(run: bytes) -> bool:
    """This is cached, since most long runs are paths and names that repeat with other numbers."""
    return _prefixes(same_digits=True).search(run.decode()) is not None


def _starts_word(text: str, start: int, prefix: str) -> bool:
    is_distinctive = len(prefix) > 3 and not prefix.isalnum()
    before = text[max(start - 3, 0) : start]
    follows_letter = before[-1:].isalpha() and before[-1].isascii()
    return is_distinctive or not follows_letter or re.search(_ESCAPE, before) is not None


def _in_run(text: str, start: int, end: int) -> Iterator[Extent]:
    while prefix := _prefixes().search(text, start, end):
        start = prefix.start() + 1
        if _starts_word(text, prefix.start(), prefix[0]) and (
            body := re.compile(_BODIES[prefix[0]]).match(text, prefix.end())
        ):
            start = body.end()
            yield prefix.start(), start


def _runs_with_prefix(text: str) -> Iterator[Extent]:
    """Yield the long runs of token characters that may contain a prefix."""
    data = text.encode("ascii", "replace")
    runs = data.translate(_MARK_RUNS) + b" "
    start = runs.find(_LONG_RUN)
    while start >= 0:
        end = runs.find(b" ", start)
        run = data[start:end].translate(SAME_DIGITS)
        if len(run) > _MAX_CACHED_LENGTH or _may_have_prefix(run):
            yield start, end
        start = runs.find(_LONG_RUN, end)


def may_find(text: str) -> bool:
    """Return whether `find` could find anything. Changing digits does not change the answer."""
    return any(_runs_with_prefix(text))


def find(text: str) -> list[Extent]:
    return [token for run in _runs_with_prefix(text) for token in _in_run(text, *run)]


def find_cut_off(text: str) -> list[Extent]:
    """Find the beginning of a token at the end of a line that was cut short."""
    start = max(len(text) - _MAX_CACHED_LENGTH, 0)
    for prefix in _prefixes().finditer(text, start):
        rest = text[prefix.end() :]
        is_random = re.fullmatch(r"(?=.*[A-Z0-9])[A-Za-z0-9_+/=-]{4,}", rest)
        if is_random and _starts_word(text, prefix.start(), prefix[0]):
            return [(prefix.start(), len(text))]
    return []
