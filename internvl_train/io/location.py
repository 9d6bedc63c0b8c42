"""Defines `Location`, which holds a URL so that its login and its signature cannot be written or printed."""

import hashlib
import re
from typing import Any, Self
from urllib.parse import quote

from internvl_train.safe_text import split_at_server, split_off_secrets

# These parameters of S3, GCS and CloudFront grant access to a file, and do not say which file is meant.
_SIGNING_PARAMETER = re.compile(
    r"(x-amz-[^=]*|x-goog-[^=]*|awsaccesskeyid|googleaccessid|signature|expires|key-pair-id)=", re.IGNORECASE
)
# Azure's have names that any server could use, so they count only beside its `sig`.
_AZURE_PARAMETER = re.compile(r"(sig|se|st|sp|spr|sv|skoid|sktid|skt|ske|sks|skv)=")
_ACCESS_PARAMETER = re.compile(r"(sig|signature|token|key|secret|password|credential|auth)=", re.IGNORECASE)


class Location(str):
    """A path or a URL. As a string, it is the URL without its login and its query string.

    So a message, a report or a JSON file gets only that. The secrets ride along in the object, also into worker
    processes, until `remote.py` opens it. String methods return plain text without them; `urls.py` keeps them.
    """

    _login: str
    _query: str

    def __new__(cls, text: str) -> Self:
        if isinstance(text, cls):
            return text
        return cls._assemble(*split_off_secrets(text))

    @classmethod
    def _assemble(cls, public: str, login: str, query: str) -> Self:
        location = str.__new__(cls, public)
        location._login = login
        location._query = query
        return location

    def __reduce__(self) -> tuple[Any, ...]:
        return self._assemble, (str(self), self._login, self._query)

    def __eq__(self, other: object) -> bool:
        """Tell `get?id=1` from `get?id=2`. Plain text is compared with what is shown."""
        if isinstance(other, Location) and self._query != other._query:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def has_secrets(self) -> bool:
        return bool(self._login or self._query)

    def on_same_server(self, url: str, keep_query: bool = True) -> Self:
        """Return another URL, which has no secrets of its own, with this one's."""
        return self._assemble(url, self._login, self._query if keep_query else "")

    def cache_identity(self) -> str:
        """Return a text that tells this file from any other, and that stays the same when a signature is renewed."""
        parameters = [parameter for parameter in self._query[1:].split("&") if not _SIGNING_PARAMETER.match(parameter)]
        if any(parameter.startswith("sig=") for parameter in parameters):
            parameters = [parameter for parameter in parameters if not _AZURE_PARAMETER.match(parameter)]
        user, has_password, _ = self._login.partition(":")
        selectors = (user if has_password else "") + "&".join(parameters)
        if not selectors:
            return str(self)
        return f"{self} {hashlib.sha256(ascii(selectors).encode()).hexdigest()}"

    def reveal(self) -> str:
        """Return the whole URL, for a request. The result must not be stored or shown."""
        if not self.has_secrets:
            return str(self)
        protocols, address = split_at_server(self)
        login = self._login
        query = self._query
        if protocols.lower().endswith(("http://", "https://")):
            # People paste passwords as they are, and fsspec would take `::` for the start of another link.
            user_and_password = login.removesuffix("@").split(":", 1)
            login = login and ":".join(quote(part, safe="%") for part in user_and_password) + "@"
            query = query.replace("::", "%3A%3A")
        return f"{protocols}{login}{address}{query}"


def shown_id(identifier: Any) -> Any:
    """Return a row's `id` for a report. A URL that grants access loses its secrets, and any other stays whole."""
    if not isinstance(identifier, str):
        return identifier
    public, login, query = split_off_secrets(identifier)
    return public if login or _ACCESS_PARAMETER.search(query) else identifier
