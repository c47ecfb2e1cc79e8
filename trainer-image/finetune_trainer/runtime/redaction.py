"""Keeps credentials out of the log and the status, where an error might quote them."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"SECRET|TOKEN(?!IZER)|PASSW|CREDENTIAL|CONNECTION_STRING|(ACCESS|API|ACCOUNT|STORAGE)_KEY")
_SHORTEST_SECRET = 8
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_SIGNATURE = re.compile(r"(?i)\b((?:sig|signature|credential|security-token|accountkey)=)[^&;\s'\"]+")
_HIDDEN = "****"


def redacted(text: str, environment: Mapping[str, str]) -> str:
    secrets = [
        value.strip()
        for name, value in environment.items()
        if _SECRET_NAME.search(name.upper()) and not name.endswith(("_FILE", "_PATH"))
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    return _SIGNATURE.sub(rf"\1{_HIDDEN}", _URL_LOGIN.sub(_HIDDEN, text))
