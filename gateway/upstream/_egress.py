"""How one upstream is reached: which headers pass and which are set, and through what proxy."""

import fnmatch
import functools
import os
import re
import urllib.request
from collections.abc import Callable, Iterable, Mapping

import aiohttp
from yarl import URL

from gateway import config
from gateway.callers import CREDENTIAL_HEADERS
from gateway.observe import log
from gateway.upstream._logins._login import LoginExpired
from gateway.upstream.profiles import PROFILES

FRAMING_HEADERS = (
    "connection", "content-encoding", "content-length", "expect", "host", "keep-alive", "proxy-*", "te",
    "trailer", "transfer-encoding", "upgrade", "accept-encoding",
)  # fmt: skip
"""They describe one connection or its bytes, so only the gateway can know their values."""
_NEVER_FROM_A_CLIENT = (*FRAMING_HEADERS, *CREDENTIAL_HEADERS, "content-type", "cookie", "x-warmgate-*")
_NEVER_TO_A_CLIENT = (*FRAMING_HEADERS, *CREDENTIAL_HEADERS, "set-cookie", "location")
_NAMES_REMEMBERED = 512
_DROPPED, _REPEATED, _ONCE = range(3)


def _matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)", re.IGNORECASE).match


def is_framing(header: str) -> bool:
    return bool(_matcher(FRAMING_HEADERS)(header))


def environment_proxy(url: URL) -> str | None:
    """What `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` say for a URL."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class Egress:
    """Built anew at each reload."""

    def __init__(self, upstream: config.Upstream) -> None:
        self._upstream = upstream
        from_environment = {name: os.environ[each].strip() for name, each in upstream.header_envs.items()}
        self.set_headers = {
            name.lower(): value for name, value in (upstream.set_headers | from_environment).items()
        }
        self._repeats = log.Repeats()
        self._proxies: dict[str, str | None] = {}
        self.found_urls: dict[str, str] = {}
        """For a base URL with a version in its path, the form that has answered: with `/v1` or without."""

        families = PROFILES[upstream.kind].headers
        is_blocked = _matcher(_NEVER_FROM_A_CLIENT + families.blocked)
        is_once, is_repeated = _matcher(families.once), _matcher(families.repeated + upstream.pass_headers)
        is_hidden, is_shown = _matcher(_NEVER_TO_A_CLIENT), _matcher(families.reply + upstream.reply_headers)

        # Clients and upstreams send the same few names again and again.
        @functools.lru_cache(_NAMES_REMEMBERED)
        def fate(name: str) -> int:
            if is_blocked(name):
                return _DROPPED
            return _ONCE if is_once(name) else _REPEATED if is_repeated(name) else _DROPPED

        @functools.lru_cache(_NAMES_REMEMBERED)
        def reaches_client(name: str) -> bool:
            return bool(is_shown(name)) and not is_hidden(name)

        self._fate, self._reaches_client = fate, reaches_client

    def request_headers(self, sent: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
        """The client's headers that pass: those that its warms repeat, and those for this request alone."""
        repeated: dict[str, str] = {}
        once: dict[str, str] = {}
        fate_of = self._fate
        for sent_name, value in sent.items():
            if fate := fate_of(sent_name):
                passed, name = repeated if fate == _REPEATED else once, sent_name.lower()
                passed[name] = f"{passed[name]},{value}" if name in passed else value
        return repeated, once

    def reply_headers(self, received: Mapping[str, str]) -> dict[str, str]:
        reaches_client = self._reaches_client
        return {name: value for name, value in received.items() if reaches_client(name)}

    def proxy_for(self, base_url: str) -> str | None:
        proxy = self._upstream.proxy
        if proxy != "env":
            return None if proxy == "none" else proxy
        if base_url not in self._proxies:
            self._proxies[base_url] = environment_proxy(URL(base_url))
        return self._proxies[base_url]

    def report(self, url: URL, error: aiohttp.ClientError) -> None:
        """Logs a failure to connect that only the operator can mend, once a minute."""
        cause = cause_of(error)
        if cause and self._repeats.is_due(cause):
            log.warning("upstream_unreachable", upstream=self._upstream.name, host=url.host, cause=cause)


def cause_of(error: BaseException) -> str | None:
    """For the operator. It never quotes the error itself, which may hold a proxy's password."""
    if isinstance(error, LoginExpired):
        return error.cause
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "it cannot be verified").rstrip(".")
        return (
            f"the TLS certificate of {error.host} is not trusted: {reason};"
            " for a private CA, set SSL_CERT_FILE to a bundle that includes it"
        )
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; check that the URL's scheme and port go together"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return "the proxy could not be reached"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"the name {error.host} does not resolve"
    return None


DIRECT = Egress(config.Upstream(("",)))
"""For a caller that has no configured upstream."""
