"""Say why a request to an object store has failed, and what to do about it."""

from typing import TYPE_CHECKING

from vbtrain.errors import InputError

if TYPE_CHECKING:
    from vbtrain.buckets.url import Url

_CREDENTIALS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or give the machine a role.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, or give the machine a "
    "service account.",
    "az": "Set AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_KEY, or give the machine a managed identity.",
}
_ENDPOINT = {"s3": "AWS_ENDPOINT_URL and AWS_REGION", "gs": "STORAGE_EMULATOR_HOST", "az": "AZURE_STORAGE_ENDPOINT"}


class BucketError(InputError):
    """A bucket cannot be used."""


class Unavailable(BucketError):
    """The store does not answer, or reports an error of its own. A later try may succeed."""


class Conflict(BucketError):
    """An object is not as the caller expected, because someone else has written or deleted it."""


def explain(url: "Url", kind: str, detail: str) -> BucketError:
    """Return the error for a kind of failure that service.py has reported."""
    credentials = _CREDENTIALS[url.scheme]
    endpoint = f"any endpoint in {_ENDPOINT[url.scheme]}"
    problem, advice = {
        "package": ("buckets need the extra `buckets`", "Run `pip install '.[buckets]'` in a clone of vbtrain."),
        "credentials": ("no credentials were found", credentials),
        "denied": ("the store refuses these credentials", f"Check what they may do in this bucket. {credentials}"),
        "bucket": (f"the bucket '{url.bucket}' does not exist", f"Create it, or check its name and {endpoint}."),
        "unconditional": (
            "the store has no conditional writes",
            "vbtrain needs them to stop two runs from writing to one folder. Upgrade the store, or use another.",
        ),
        "refused": ("the request cannot succeed", f"Check the URL and {endpoint}."),
        "unavailable": ("the store is not available", f"Check the network and {endpoint}."),
    }[kind]
    error_class = Unavailable if kind == "unavailable" else BucketError
    place = str(url).partition("/.")[0]  # vbtrain's own hidden objects mean nothing to the user
    return error_class(f"{place}: {problem} ({detail}). {advice}")
