"""Bringing a mirror up to date with a run's folder: new objects, then the manifest, and then the deletions."""

import re
from collections.abc import Collection, Mapping

from framework.mirror.blocks import BlockWriter
from framework.mirror.bucket import Bucket
from framework.mirror.checkpoints import is_stored
from framework.mirror.claim import Claim
from framework.mirror.manifest import Manifest, StoredCheckpoint, versions
from framework.run_folder.checkpoints import samples_in
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL
from framework.run_folder.retention import Saved

_OURS = re.compile(r"\d+/(blocks/|epc\[)")


class Publisher:
    """One launch's writing, on rank 0. Any call may fail with `Unreachable`, and can then be made again."""

    def __init__(self, bucket: Bucket, claim: Claim, folder: RunFolder, first: Manifest, keep: int | None) -> None:
        """`first` has this launch's version, and what its attempt holds so far."""
        self._bucket, self._claim, self._folder, self._keep = bucket, claim, folder, keep
        self._manifest, self.version = first, first.version
        self._blocks, self._serial = BlockWriter(bucket, first), 0
        self._incomplete: set[str] = set()  # left by a launch on several hosts, or pruned before their turn
        # After a kill or a failure, it may have objects that no manifest lists. It may also have lost some.
        self.is_in_doubt = True
        self._found: set[str] | None = None

    def missing(self, saved: Saved | None) -> tuple[list[str], list[str]]:
        """The checkpoints that a resume would need, and the others. Each newest first."""
        self._claim.check()
        if self.is_in_doubt:
            self._take_stock()
        if saved is None:
            return [], []
        stored, here = self._manifest.checkpoints, {file.parent.name for file in self._folder.checkpoints()}
        here = {name for name in here if samples_in(name) <= samples_in(saved.name)}
        new = here - stored.keys()
        if saved.name in here and not is_stored(self._folder, saved.name, self._manifest):  # it may be saved again
            new.add(saved.name)
        wanted = [name for name in saved.kept({*here, *stored}, self._keep) if name in new - self._incomplete]
        needed = [name for name in wanted if name == saved.name or name in saved.protected]
        return needed, [name for name in wanted if name not in needed]

    def _take_stock(self) -> None:
        """What is lost counts as not yet sent."""
        listed, folder = self._manifest, self.version.folder
        self._found = set(self._bucket.names_below(folder))
        lost = {name for name in listed.objects() - self._found if not self._bucket.has(f"{folder}/{name}")}
        files = {name: blocks for name, blocks in listed.files.items() if lost.isdisjoint(blocks)}
        whole = {n: c for n, c in listed.checkpoints.items() if lost.isdisjoint(f"{c.folder}/{f}" for f in c.files)}
        self._manifest, self.is_in_doubt = listed.model_copy(update={"files": files, "checkpoints": whole}), False
        self._blocks.forget_all_but(self._manifest)

    def publish(
        self, saved: Saved | None, summary: bytes, tried: Collection[str], uploaded: Mapping[str, StoredCheckpoint]
    ) -> None:
        """`summary` was read before `saved`, so it never tells of an end whose checkpoint is not here."""
        before, checkpoints = self._manifest, self._manifest.checkpoints | dict(uploaded)
        self._incomplete |= set(tried) - uploaded.keys() - {saved.name if saved else ""}
        protected = list(saved.protected) if saved and saved.name in checkpoints else before.protected
        kept = (saved or Saved("", ()))._replace(protected=protected).kept(checkpoints, self._keep)
        checkpoints = {name: checkpoints[name] for name in kept}
        journals = {f"{name}/{JOURNAL}" for name in checkpoints} & before.files.keys()  # some are in the mirror alone
        files = {name: before.files[name] for name in journals}
        files |= self._blocks.store_run(self._folder, summary, checkpoints)
        manifest = before.model_copy(update={"files": files, "checkpoints": checkpoints, "protected": protected})
        if manifest != before or self._found is not None:
            self._serial += 1  # also if the write fails, because it may have arrived all the same
            manifest.version = self.version._replace(serial=self._serial)
            self._bucket.write(manifest.version.name, manifest.model_dump_json().encode())
            self._manifest = manifest
            self._blocks.forget_all_but(manifest)
            self._delete_unlisted(before)

    def _delete_unlisted(self, before: Manifest) -> None:
        """A newcomer claims first and reads then. So if there is none yet, it will read the manifest just written."""
        self._claim.check()
        bucket, version = self._bucket, self._manifest.version
        present = before.objects() | (self._found or set())
        for other in versions(bucket):
            if other.attempt == version.attempt and other < version:
                bucket.delete(other.name)
        for name in present - self._manifest.objects():
            if _OURS.match(name):
                bucket.delete(f"{version.folder}/{name}")
        self._found = None
