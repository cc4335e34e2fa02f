"""A mirror on S3, or on a service that speaks its protocol."""

from collections.abc import Iterator
from typing import Any

from resumer.mirror.stores import UrlStore

# botocore 1.36 began to send checksums that many services refuse, and to hold a part of an object against the
# checksum of all of it. Checkpoints have their own.
_NO_CHECKSUMS = dict.fromkeys(("request_checksum_calculation", "response_checksum_validation"), "when_required")


class S3Store(UrlStore):
    """Asks for nothing outside its prefix, and never creates a bucket."""

    def _client_options(self) -> dict[str, Any]:
        import fsspec
        from botocore.config import Config

        options = super()._client_options()
        config: dict[str, Any] = {key: value for key, value in _NO_CHECKSUMS.items() if key in Config.OPTION_DEFAULTS}
        if style := options.pop("addressing_style", None):
            config["s3"] = {"addressing_style": style}
        if version := options.pop("signature_version", None):
            config["signature_version"] = version
        return options | {"config_kwargs": config | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})}

    def _place(self, name: str) -> str:
        return self._path(name)  # to s3fs, making a folder means making its bucket

    def _drop_folder(self, name: str) -> None:
        pass

    def files(self, name: str) -> dict[str, int]:
        """Not `ls`, which takes a request for each folder, and says that a file is absent if it cannot list it."""
        bucket, _, key = self._path(name).partition("/")
        return {
            name + entry["Key"].removeprefix(key): entry["Size"]
            for entry in self._objects(bucket, key)
            if f"{entry['Key']}/".startswith(f"{key}/") and not entry["Key"].endswith("/")
        }

    def _objects(self, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
        """A page may be short, or empty, and still not be the last."""
        after: dict[str, str] = {}
        while True:
            try:
                page = self._system.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **after)
            except FileNotFoundError:
                raise FileNotFoundError(f"there is no bucket {bucket!r}; check its name, or create it") from None
            yield from page.get("Contents", ())
            if not page.get("IsTruncated"):
                return
            after = {"ContinuationToken": page["NextContinuationToken"]}
