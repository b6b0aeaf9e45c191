"""The forms that a secret takes in a URL, a `repr`, JSON, a shell's trace and base64."""

import base64
import json
from urllib.parse import quote, quote_plus

_MIN_BASE64_LENGTH = 12


def spellings(secret: str) -> set[str]:
    data = secret.encode(errors="replace")
    found = {secret, quote(data), quote(data, safe=""), quote_plus(data), repr(data)[2:-1]}
    found |= {repr(secret)[1:-1], repr(f'"{secret}')[2:-1], json.dumps(secret)[1:-1]}
    found.add(secret.replace("'", r"'\''"))
    for shift in range(3) if len(data) >= _MIN_BASE64_LENGTH else ():
        # Base64 encodes groups of 3 bytes. For each alignment, take the groups that lie wholly
        # within the secret.
        groups = data[shift:]
        found.add(base64.b64encode(groups[: len(groups) // 3 * 3]).decode())
    return found
