"""What a request's image URL may reach: by default, nothing outside the request."""

import http.client
import os
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

from onefit.errors import OnefitError, blame
from onefit.images.pictures import read_data_url

MAX_BYTES = 32 * 2**20

_SECONDS, _MAX_REDIRECTS = 10, 3
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_TOO_LARGE = f"its file has more than the {MAX_BYTES >> 20} MiB that an image may have."


class MediaSources:
    def __init__(self, hosts: Sequence[str], folder: str | None) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._folder = Path(os.path.expanduser(folder)).resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise OnefitError(f"allowed_local_media_path must be a folder, and {folder} is none.")

    def read(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            return read_data_url(url)
        with blame("its URL is not valid", ValueError):
            parts = urlsplit(url)
        if parts.scheme == "file":
            return self._read_file(parts)
        with blame("it cannot be fetched", OSError, ValueError, http.client.HTTPException):
            return self._fetch(url)

    def _read_file(self, url: SplitResult) -> bytes:
        if self._folder is None:
            raise OnefitError("a file is read only from the folder that allowed_local_media_path names.")
        # One answer for all, so that it tells nothing about the files elsewhere.
        refusal = OnefitError("it is no file within allowed_local_media_path.")
        try:
            path = Path(unquote(url.path)).resolve(strict=True)
            if url.netloc not in ("", "localhost") or not path.is_relative_to(self._folder) or not path.is_file():
                raise refusal
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except (OSError, ValueError, RuntimeError):
            raise refusal from None
        if len(content) > MAX_BYTES:
            raise OnefitError(_TOO_LARGE)
        return content

    def _fetch(self, url: str) -> bytes:
        """It connects to the very host that was checked, after a redirect too."""
        deadline = time.monotonic() + _SECONDS
        for _ in range(_MAX_REDIRECTS + 1):
            parts = urlsplit(url)
            if parts.scheme not in _CONNECTIONS:
                raise OnefitError("its URL must start with data:, https:, http: or file:.")
            if parts.hostname is None or parts.hostname not in self._hosts:
                raise OnefitError(f"the host {parts.hostname} is not among allowed_media_domains. Send a data URL.")
            with closing(_CONNECTIONS[parts.scheme](parts.hostname, parts.port, timeout=_SECONDS)) as connection:
                connection.request("GET", f"{parts.path or '/'}{parts.query and '?'}{parts.query}")
                with connection.getresponse() as response:
                    if response.status == http.client.OK:
                        return _read_body(response, deadline)
                    if response.status not in (301, 302, 303, 307, 308):
                        raise OnefitError(f"its host answered with status {response.status}.")
                    url = urljoin(url, response.getheader("Location", ""))
        raise OnefitError(f"it is redirected more than {_MAX_REDIRECTS} times.")


def _read_body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    content = bytearray()
    while piece := response.read1(2**16):
        content += piece
        if len(content) > MAX_BYTES:
            raise OnefitError(_TOO_LARGE)
        if time.monotonic() > deadline:
            raise OnefitError(f"it took more than {_SECONDS} seconds.")
    return bytes(content)
