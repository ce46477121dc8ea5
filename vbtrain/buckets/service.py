"""Serve the requests of client.py with obstore. This runs as a program of its own, and imports nothing of vbtrain."""

import json
import os
import re
import secrets
import signal
import sys
import threading
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

Progress = Callable[[int], None]

_PART_BYTES = 8 << 20
_MAX_PARTS = 9_000  # S3 takes 10,000
_PARTS_IN_FLIGHT = 8
_SMALL_TIMEOUT = timedelta(seconds=15)
_PART_TIMEOUT = timedelta(seconds=120)
_RETRIES = {
    "max_retries": 5,
    "backoff": {"init_backoff": timedelta(seconds=0.15), "max_backoff": timedelta(seconds=2)},
}
# The variables of Azure's own tools that obstore knows by other names, and the fields of a connection string.
_AZURE_KEYS = {
    "AZURE_STORAGE_ACCOUNT": "account_name",
    "AZURE_STORAGE_KEY": "account_key",
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "BlobEndpoint": "endpoint",
    "SharedAccessSignature": "sas_key",
}
_STATUS = re.compile(r"status code: (\d{3})[^:]*|\b(40[13]) (?:Unauthorized|Forbidden)")
_NO_CREDENTIALS = re.compile(r"token request|Account must be|(credentials?|account) file")
_WRONG_ENDPOINT = re.compile(r"redirect|InvalidUri|InvalidCertificate")

_opening = threading.Lock()
_replying = threading.Lock()


class NoCredentials(Exception):
    """botocore has found no credentials."""


class FenceFails(Exception):
    """An upload must not be completed."""


def _s3_settings() -> dict[str, Any]:
    """Ask botocore for the credentials and the region, since obstore knows nothing of profiles or single sign-on."""
    import botocore.session

    session = botocore.session.Session()
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or session.get_scoped_config().get("endpoint_url")
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    settings = {key: value for key, value in {"endpoint": endpoint, "region": region}.items() if value}
    if bundle := session.get_config_variable("ca_bundle"):
        os.environ["SSL_CERT_FILE"] = os.path.expanduser(bundle)  # where obstore looks for certificate authorities
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true"):
        return settings
    credentials = session.get_credentials()
    if credentials is None:
        raise NoCredentials("none in the environment, in ~/.aws or from the machine")

    def provide() -> dict[str, Any]:
        current = credentials.get_frozen_credentials()  # botocore renews them 15 minutes before they expire
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(UTC) + timedelta(minutes=10),
        }

    return settings | {"credential_provider": provide}


@cache
def _settings(scheme: str) -> dict[str, Any]:
    """Return the settings that the cloud's own tools would find, and that obstore would not."""
    if scheme == "s3":
        return _s3_settings()
    if scheme == "gs":
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        return {"base_url": emulator, "skip_signature": True} if emulator else {}
    fields = re.findall(r"(\w+)=([^;]*)", os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""))
    return {_AZURE_KEYS[name]: value for name, value in [*os.environ.items(), *fields] if name in _AZURE_KEYS}


@cache
def _open(root: str, timeout: timedelta) -> Any:
    from obstore.store import from_url

    client = {"allow_http": True, "timeout": timeout}  # only an endpoint that the user names can be http
    retries = _RETRIES | {"retry_timeout": 2 * timeout}
    return from_url(root, client_options=client, retry_config=retries, **_settings(root[:2]))  # type: ignore[call-overload]


def _stat(meta: dict[str, Any]) -> dict[str, Any]:
    modified = meta["last_modified"].timestamp()
    return {"size": meta["size"], "modified": modified, "etag": meta["e_tag"] or "", "version": meta["version"]}


def _download(store: Any, key: str, path: Path, size: int, etag: str, progress: Progress) -> None:
    scratch = path.with_name(f".{path.name}.tmp-{secrets.token_hex(4)}")

    def fetch(start: int) -> None:
        options = {"range": (start, min(size, start + _PART_BYTES)), "if_match": etag or None}
        part = memoryview(store.get(key, options=options).bytes())
        with scratch.open("r+b") as file:
            file.seek(start)
            file.write(part)
        progress(len(part))

    try:
        scratch.touch()
        with ThreadPoolExecutor(_PARTS_IN_FLIGHT) as pool:
            list(pool.map(fetch, range(0, size, _PART_BYTES)))
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _holds(store: Any, fence: list[str] | None) -> bool:
    """Return whether the object that a fence names starts with its text."""
    if fence is None:
        return True
    key, start = fence
    with suppress(FileNotFoundError):
        return bytes(store.get_range(key, start=0, length=len(start))) == start.encode()
    return False


def _upload(store: Any, key: str, path: Path, fence: list[str] | None, progress: Progress) -> bool:
    """Upload a file. Return False if the fence does not hold once the file has been read."""
    refused = threading.Event()
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        part_bytes = max(_PART_BYTES, size // _MAX_PARTS)

        def parts() -> Iterator[bytes]:
            while part := file.read(part_bytes):
                yield part
                progress(len(part))
            with ThreadPoolExecutor(1) as pool:  # obstore runs this iterator, and cannot be entered twice by a thread
                holds = pool.submit(_holds, store, fence).result()
            if not holds:
                refused.set()
                raise FenceFails

        try:
            if size > part_bytes:
                store.put(key, parts(), chunk_size=part_bytes, max_concurrency=_PARTS_IN_FLIGHT)
            else:
                store.put(key, b"".join(parts()), use_multipart=False)
        except Exception:  # obstore wraps the iterator's error
            if not refused.is_set():
                raise
    return not refused.is_set()


def _delete(store: Any, root: str, keys: list[str]) -> bool:
    for batch in [keys] if root.startswith("s3") else keys:  # in the other stores, a missing key would end a batch
        with suppress(FileNotFoundError):
            store.delete(batch)
    return True


def _perform(request: dict[str, Any], progress: Progress) -> Any:
    """Carry out a request. Return None if its object is missing, or if its condition does not hold."""
    from obstore.exceptions import AlreadyExistsError, PreconditionError

    action = request["action"]
    key = request["key"]
    with _opening:
        store = _open(request["root"], _PART_TIMEOUT if "path" in request else _SMALL_TIMEOUT)
    try:
        if action == "list":
            return {meta["path"]: _stat(meta) for meta in store.list(key or None).collect()}
        if action == "stat":
            return _stat(store.head(key))
        if action == "get":
            response = store.get(key)
            return {"stat": _stat(response.meta), "content": b64encode(response.bytes()).decode()}
        if action == "put":
            return store.put(key, b64decode(request["content"]), mode=request["mode"], use_multipart=False)
        if action == "download":
            _download(store, key, Path(request["path"]), request["size"], request["etag"], progress)
            return True
        if action == "upload":
            return _upload(store, key, Path(request["path"]), request["fence"], progress)
        return _holds(store, request["fence"]) and _delete(store, request["root"], request["keys"])
    except (AlreadyExistsError, PreconditionError):
        return None
    except FileNotFoundError as error:
        if error.errno or action not in ("stat", "get", "download") or _classify(error)[0] == "bucket":
            raise
        return None


def _classify(error: BaseException) -> tuple[str, Any]:
    """Return the kind of a failure, and its cause in a few words. obstore tells most kinds apart only in its text."""
    if isinstance(error, OSError) and error.errno:
        return "file", [error.errno, error.strerror, error.filename]
    text, _, causes = str(error).partition("\n\nDebug source")
    status = _STATUS.search(text)
    code = int(status[1] or status[2]) if status else 0
    detail = _cause(text, causes)
    is_from_botocore = type(error).__module__.startswith("botocore")
    is_our_fault = 300 <= code < 500 and code not in (408, 409, 429) and "RequestTimeout" not in text
    kinds = {
        "package": isinstance(error, ImportError),
        "credentials": isinstance(error, NoCredentials) or is_from_botocore or _NO_CREDENTIALS.search(text),
        "bucket": "NoSuchBucket" in text or "ContainerNotFound" in text,
        "denied": code in (401, 403),
        "unconditional": code == 501 or isinstance(error, NotImplementedError),
        "refused": is_our_fault or isinstance(error, ValueError) or _WRONG_ENDPOINT.search(text + detail),
    }
    return next((kind for kind, applies in kinds.items() if applies), "unavailable"), detail


def _cause(text: str, causes: str) -> str:
    """Return what the store has said, or else why it could not be reached."""
    said = re.findall(r"<(?:Code|Message)>([^<\n]+)", text)
    if "HTTP error" in text:  # there was no reply, and only the chain of causes says why
        found = re.findall(r'InvalidCertificate\(\s*\w+|TimedOut|(?<=(?:error|ssage): ")[^"]+', causes)
        said = [re.sub(r"\(\s*", ": ", cause) for cause in found[-1:]]
    status = _STATUS.search(text)
    cause = ": ".join(said) or (status[0] if status else re.sub(r"\?\S+", "", text))  # a query may hold a signature
    return " ".join(cause.split())[:300].rstrip(".")


def _serve(request: dict[str, Any]) -> None:
    def reply(**fields: Any) -> None:
        with _replying, suppress(BrokenPipeError):
            print(json.dumps({"number": request["number"], **fields}), flush=True)

    try:
        reply(result=_perform(request, lambda count: reply(progress=count)))
    except BaseException as error:  # a panic in Rust is no Exception
        kind, detail = _classify(error)
        reply(error=kind, detail=detail)


def main() -> None:
    # A scheduler signals every process of a job, and the last checkpoint must still be uploaded.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):
            threading.Thread(target=_serve, args=(json.loads(line),), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main()
