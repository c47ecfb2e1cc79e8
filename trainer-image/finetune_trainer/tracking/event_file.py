"""An attempt's file for TensorBoard. It grows in the pod, and is copied to the output from there."""

import os
import shutil
import time
import uuid
from dataclasses import replace
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from finetune_api.base import is_bucket_url
from finetune_trainer.runtime.channel import RunResult, WorkerChannel
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.tracking.delivery import Ending, MetricsQueue, Point, TrackerConfig, final_point

FOLDER = "tensorboard"
_UPLOAD_SECONDS = 30  # an object cannot be appended to, so each time all of it is sent


class EventFile:
    def __init__(self, channel: WorkerChannel, config: TrackerConfig) -> None:
        self._channel = channel
        self._folder = f"{(config.output or '').rstrip('/')}/{FOLDER}"
        self.name = f"TensorBoard's folder {self._folder}"
        # TensorBoard reads the files in the order of their names.
        self._file = channel.folder / f"events.out.tfevents.{time.time():.6f}.{config.attempt}.{uuid.uuid4().hex[:8]}"
        self._queue = MetricsQueue(channel.metrics_file())
        self._writer: RecordWriter | None = None
        self._has_final = False
        self._copied_bytes = 0
        self._next_copy = 0.0

    def catch_up(self) -> None:
        self._write_posted()
        if time.monotonic() >= self._next_copy:
            self._copy()

    def finish(self, ending: Ending) -> None:
        if (finished := self._channel.read(RunResult)) and finished.is_stored:
            return
        self._write_posted()
        if ending.result.metrics and not self._has_final:
            final = final_point(ending.result, self._queue.last_step)
            # It can be of an early step, whose successors must stay.
            self._write([final], repeats_from=None)
            self._has_final = True
        self._copy()

    def _write_posted(self) -> None:
        for points in self._queue.batches():
            self._write(points, repeats_from=points[0].step)

    def _write(self, points: list[Point], repeats_from: int | None) -> None:
        events = []
        if self._writer is None:
            self._writer = RecordWriter(str(self._file))
            events.append(Event(wall_time=points[0].time, file_version="brain.Event:2"))
            if repeats_from is not None:  # TensorBoard then drops what earlier attempts wrote from that step on
                start = SessionLog(status=SessionLog.START)
                events.append(Event(wall_time=points[0].time, step=repeats_from, session_log=start))
        for point in points:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in point.metrics.items()]
            events.append(Event(wall_time=point.time, step=point.step, summary=Summary(value=values)))
        for event in events:
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def _copy(self) -> None:
        size = self._file.stat().st_size if self._writer else 0
        if size == self._copied_bytes:
            return
        if is_bucket_url(self._folder):
            # Not with the bucket's own retries, which would hold up the job's end for minutes.
            replace(Bucket.at(self._folder), retries=False).upload(self._file, self._file.name)
            self._next_copy = time.monotonic() + _UPLOAD_SECONDS
        else:
            self._extend(Path(self._folder, self._file.name))
        self._copied_bytes = size

    def _extend(self, copy: Path) -> None:
        """Appends from the copy's own end, which is right also after a write that failed half-way."""
        copy.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("rb") as source, copy.open("ab") as target:
            source.seek(target.seek(0, os.SEEK_END))
            shutil.copyfileobj(source, target)
