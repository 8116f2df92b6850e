"""Patterns for the formats of strings. Each allows only texts that both jsonschema and pydantic accept."""

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_DURATION = "P(N(Y(NM(ND)?)?|M(ND)?|D)(TX)?|TX|NW)".replace("X", "N(H(NM(NS)?)?|M(NS)?|S)").replace("N", "[0-9]{1,5}")
_LABEL = "[a-zA-Z0-9]{1,30}(-[a-zA-Z0-9]{1,15}){0,2}"
_HOST = rf"({_LABEL}\.){{0,3}}{_LABEL}"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_GROUPS = f"({_GROUP}(:{_GROUP}){{0,2}})?"
_URI_PART = "([a-zA-Z0-9._~!$&()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"


def _uuid(version: str = "H", variant: str = "H") -> str:
    return f"H{{8}}-H{{4}}-{version}H{{3}}-{variant}H{{3}}-H{{12}}".replace("H", "[0-9a-fA-F]")


# llguidance's own let more through, such as second 60 and the 29th of any February.
TOO_LAX = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": rf"[a-zA-Z0-9_+-]{{1,21}}(\.[a-zA-Z0-9_+-]{{1,20}}){{0,2}}@({_LABEL}\.){{1,2}}[a-zA-Z]{{2,24}}",
    "hostname": _HOST,
}
# pydantic's, which llguidance lacks. With None, any string will do.
LACKING = {f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)} | dict.fromkeys(
    ("path", "binary", "password")
)
# For strings that stand outside JSON, which llguidance's own formats cannot serve.
PATTERNS = TOO_LAX | {
    "uuid": _uuid(),
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "ipv6": f"({_GROUP}:){{7}}{_GROUP}|{_GROUPS}::{_GROUPS}",
    "uri": f"[a-z][a-z0-9]{{0,15}}://{_HOST}(:[0-9]{{1,4}})?(/{_URI_PART})?(#{_URI_PART})?",
}
