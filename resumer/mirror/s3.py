"""A mirror on S3, or on a service that speaks its protocol."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from resumer.mirror.stores import CHUNK, UrlStore

# botocore 1.36 began to send checksums that many services refuse, and to hold a part of an object against the
# checksum of all of it. Checkpoints have their own.
_NO_CHECKSUMS = dict.fromkeys(("request_checksum_calculation", "response_checksum_validation"), "when_required")
_UPLOAD = "upload"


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

    def move(self, source: str, target: str, size: int) -> None:
        """In two requests, as every small file comes this way."""
        if size <= CHUNK:
            with suppress(OSError):
                (bucket, key), (_, target_key) = self._key(source), self._key(target)
                origin = {"Bucket": bucket, "Key": key}
                self._system.call_s3("copy_object", Bucket=bucket, Key=target_key, CopySource=origin)
                return self._system.rm_file(self._path(source))
        self.copy(source, target, size)
        return self._system.rm_file(self._path(source))

    def _key(self, name: str) -> tuple[str, str]:
        bucket, _, key = self._path(name).partition("/")
        return bucket, key

    def write_via(self, via: str, name: str, chunks: Iterable[bytes], size: int, check: Callable[[], None]) -> None:
        """An upload in parts is staged by its nature, and needs no copy. `via` gets a note by which to abort it."""
        if size <= CHUNK:
            return super().write_via(via, name, chunks, size, check)
        with self._writing(name, size) as file:
            for chunk in chunks:
                had_begun = bool(file.mpu)
                file.write(chunk)
                if file.mpu and not had_begun:
                    note = f"{file.mpu['UploadId']}\n{name}".encode()
                    self.write(f"{via}/{_UPLOAD}", [note], len(note))
            check()
        return self.remove(via)

    def unstage(self, via: str) -> None:
        for note, size in self.files(via).items():
            if note.endswith(f"/{_UPLOAD}"):
                upload, _, name = self.read(note, 0, size).decode().partition("\n")
                bucket, key = self._key(name)
                with suppress(FileNotFoundError, PermissionError):  # it is over, or the keys may not abort
                    self._system.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload)
        self.remove(via)

    def files(self, name: str) -> dict[str, int]:
        """Not `ls`, which takes a request for each folder, and says that a file is absent if it cannot list it."""
        bucket, key = self._key(name)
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
