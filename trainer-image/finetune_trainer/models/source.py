"""A pretrained model's files, config and tokenizer, from the hub, a folder or a bucket: all but the weights."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils.hub import cached_file

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.messages import one_line
from finetune_api.names import SETTINGS_FILE
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.files import refuse_lfs_pointer
from finetune_trainer.data.reader import Reader
from finetune_trainer.data.validation import Facts, Pretrained
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage import hub
from finetune_trainer.storage.manifest import file_digest, json_digest

log = logging.getLogger(__name__)

T = TypeVar("T")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# In an adapter's finetune.json: what its head changes in the base model's config.
HEAD_CONFIG = "headConfig"
# Their positions start after the padding index.
_POSITIONS_FROM_2 = re.compile(r".*roberta.*|camembert|data2vec-text|esm|ibert|longformer|luke|markuplm|mpnet|xmod")
_TOKENIZER_FILE = re.compile(r".*(config|vocab|token|merges|spm|piece|bpe).*")
_CASED_SHARE = 0.05
_SAMPLED_EXAMPLES, _SAMPLED_CHARACTERS = 200, 300
_NO_LIMIT = 10**6


@dataclass(frozen=True)
class ModelLocation:
    """A model's name on the hub, its folder or its bucket URL."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    copy: Path | None = None
    """Where this node has the files of a model from a bucket, or a cache those of one from the hub."""
    commit: str | None = None
    files_for: str | None = None
    """A task that reads further files, so that a cache's copy which another task made would not do."""
    wants_prefix_space: bool = False
    chat_template: str | None = None
    adapter: Path | None = None
    """The folder that the user named, if this is only the base model of the adapter there."""

    @property
    def folder(self) -> Path:
        return self.copy or Path(self.name)

    @property
    def _repository(self) -> hub.Repository | None:
        is_local = is_bucket_url(self.name) or _looks_like_path(self.name) or os.path.lexists(self.name)
        return None if is_local else hub.Repository("model", self.name, self.revision)

    @property
    def _cache_key(self) -> list[str | None]:
        """An adapter may have a tokenizer, and then that of its base model is not fetched."""
        return [self.name, self.revision, *filter(None, [self.files_for, "under an adapter" if self.adapter else None])]

    def read_json(self, file: str) -> Any:
        """None if the model has no such file."""

        def find(name: str, revision: str | None, **_: object) -> str | None:
            quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
            return cached_file(name, file, revision=revision, **quiet)

        try:
            return json.loads(Path(path).read_bytes()) if (path := self.fetch(find)) else None
        except (OSError, ValueError, RecursionError) as error:
            raise InvalidInput(f"The {file} of {self.name} cannot be read: {error}.") from None

    def fetch(self, loader: Callable[..., T], **options: Any) -> T:
        options |= {"revision": self.commit or self.revision, "trust_remote_code": self.trust_remote_code}
        return self.explained(lambda: loader(str(self.copy or self.name), **options))

    def explained(self, load: Callable[[], T]) -> T:
        described = f"{self.name} at revision {self.revision}" if self.revision else self.name
        try:
            return hub.fetch("model", described, load)
        except InvalidInput:
            self.refuse_lfs_pointers(re.compile(".*"))
            raise

    def refuse_lfs_pointers(self, names: re.Pattern[str]) -> None:
        for path in sorted(self.folder.glob("*")):
            if names.fullmatch(path.name) and path.is_file() and os.access(path, os.R_OK):
                refuse_lfs_pointer(path)

    def on_disk(self, download: Callable[[str, str], Path]) -> Self:
        """Finds the base model if this is an adapter. `download` takes a bucket URL and a name for its folder."""
        found = replace(self, copy=download(self.name, "pretrained")) if is_bucket_url(self.name) else self
        if not os.path.isfile(found.folder / ADAPTER_CONFIG) or (found.folder / "config.json").exists():  # noqa: PTH113
            return found
        config = found.read_json(ADAPTER_CONFIG)
        if not (isinstance(config, dict) and isinstance(base := config.get("base_model_name_or_path"), str) and base):
            raise InvalidInput(f"The {ADAPTER_CONFIG} of {self.name} names no base_model_name_or_path.")
        if _looks_like_path(base) and not is_bucket_url(base) and not os.path.lexists(base):
            raise InvalidInput(
                f"The adapter {self.name} is for the model {one_line(base)}, which does not exist here. "
                f"Put it there, or change base_model_name_or_path in {ADAPTER_CONFIG}."
            )
        copy = download(base, "base") if is_bucket_url(base) else None
        return replace(self, name=base, revision=config.get("revision"), copy=copy, adapter=found.folder)

    def resolved(self, downloads: hub.Downloads) -> Self:
        """Pins a model on the hub to the run's commit, and finds the cache's copy of it."""
        if not (repository := self._repository):
            return self
        copy = downloads.find(repository, self._cache_key)
        return replace(self, copy=copy, commit=downloads.commit_of(repository))

    def keep_copy(self, downloads: hub.Downloads) -> Self:
        """Call this once the model is loaded, when the hub's client has fetched all that it needs."""
        if self.copy or downloads.cache.root is None or not (repository := self._repository):
            return self
        config = cached_file(self.name, "config.json", revision=self.commit or self.revision, local_files_only=True)
        snapshot = Path(str(config)).parent
        files = {str(path.relative_to(snapshot)): path for path in snapshot.rglob("*") if path.is_file()}
        return replace(self, copy=downloads.keep(repository, self._cache_key, files))


@dataclass(frozen=True)
class ModelSource:
    location: ModelLocation
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    export: JsonObject
    """Its `finetune.json`, if a job exported it."""

    @property
    def max_length(self) -> int:
        positions: int = getattr(self.config, "max_position_embeddings", None) or 0
        if positions > 0:
            return positions - 2 * bool(_POSITIONS_FROM_2.fullmatch(self.config.model_type))
        # The tokenizer of an export has the length that it was trained with, which is no limit of the model.
        return _NO_LIMIT if self.export else min(_NO_LIMIT, int(self.tokenizer.model_max_length))

    def fit_length(self, wanted: int | None, default: int) -> int:
        if wanted and wanted > self.max_length:
            raise InvalidInput(
                f"training.maxLength is {wanted}, but {self.location.name} takes at most {self.max_length} tokens."
            )
        return wanted or min(default, self.max_length)

    def export_for(self, task: str) -> JsonObject:
        return self.export if self.export.get("task") == task else {}

    def settings_for(self, reader: Reader[Any]) -> JsonObject:
        return reader.model_settings(self.location.read_json) if reader.model_settings else {}

    def head_labels(self, reader: Reader[Any]) -> list[str]:
        """A config has two labels even if its model has no head, so its architecture must say that there is one."""
        names = [str(name) for _, name in sorted((self.config.id2label or {}).items())]
        architectures = self.config.architectures or []
        if any(name.endswith(reader.head) for name in architectures) or (
            "labels" in self.export and reader.head == Reader.head
        ):
            return names
        is_unknown = not any(hasattr(transformers, name) for name in architectures)
        return names if is_unknown and names != ["LABEL_0", "LABEL_1"] else []

    def facts_with(self, examples: Examples[Any], reader: Reader[Any]) -> Facts:
        """Adds what `validation` needs to know of the model."""
        shares = {}
        parts = {"train": examples.train, "eval": examples.eval}
        for purpose in examples.facts.counts:
            sample = parts[purpose].select(slice(None, None, 1 + len(parts[purpose]) // _SAMPLED_EXAMPLES))
            shares[purpose] = self._unknown_share(
                [x[:_SAMPLED_CHARACTERS] for f in reader.inputs for x in sample.values(f) if x]
            )
        export = self.export_for(examples.facts.recipe.task)
        head, settings = self.head_labels(reader), self.settings_for(reader)
        name, tokenizer = self.location.name, self.tokenizer
        model = Pretrained(name, tokenizer.is_fast, head, export, shares, settings, bool(tokenizer.chat_template))
        return replace(examples.facts, model=model)

    def _unknown_share(self, texts: list[str]) -> float:
        unknown = self.tokenizer.unk_token_id
        rows = self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
        # SentencePiece writes the space before an unknown word as a token, which would hide half of them.
        space = {self.tokenizer.convert_tokens_to_ids("\u2581")} - {unknown}
        tokens = [token for row in rows for token in row if token not in space]
        return tokens.count(unknown) / len(tokens) if tokens else 0

    def tokenizer_digest(self) -> str:
        """Of all that shapes its tokens. Take it before the tokenizer is used, which changes its state."""
        tokenizer = self.tokenizer
        if tokenizer.is_fast:
            model: object = tokenizer.backend_tokenizer.to_str()
        else:
            with tempfile.TemporaryDirectory() as folder:
                model = [file_digest(Path(name)) for name in tokenizer.save_vocabulary(folder)], tokenizer.get_vocab()
        options = {
            name: str(value)
            for name, value in tokenizer.init_kwargs.items()
            if not name.endswith(("_file", "_path", "_local", "_only", "_hash"))
            and name not in ("revision", "vocab", "merges")
        }
        state = [tokenizer.truncation_side, tokenizer.model_input_names, tokenizer.split_special_tokens]
        return json_digest([type(tokenizer).__name__, model, options, state])


def open_source(location: ModelLocation, *, legacy: bool = False) -> ModelSource:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = location.name
    _check_folder(name, location.folder)
    location.refuse_lfs_pointers(_TOKENIZER_FILE)
    config = location.fetch(AutoConfig.from_pretrained)
    if getattr(config, "quantization_config", None):
        raise InvalidInput(
            f"The model {name} is stored quantized, which is not supported. Give the model that it was made from. "
            "A job can hold that in 4 bits, with recipe.quantization."
        )
    own = location
    if location.adapter and (location.adapter / "tokenizer_config.json").exists():
        own = ModelLocation(str(location.adapter), trust_remote_code=location.trust_remote_code)
    tokenizer = own.fetch(AutoTokenizer.from_pretrained)
    if not isinstance(export := own.read_json(SETTINGS_FILE) or {}, dict):  # it may have been uploaded to the hub
        raise InvalidInput(f"The {SETTINGS_FILE} of {own.name} cannot be read: it is not an object.")
    if head := export.get(HEAD_CONFIG):
        config = type(config).from_dict(config.to_dict() | head)
    adjusted = _adjusted_tokenizer(tokenizer, location, own, config, may_restore_case=not (legacy or export))
    return ModelSource(location, config, adjusted, export)


def _adjusted_tokenizer(
    tokenizer: PreTrainedTokenizerBase,
    location: ModelLocation,
    own: ModelLocation,
    config: PreTrainedConfig,
    *,
    may_restore_case: bool,
) -> PreTrainedTokenizerBase:
    """Checks it against the model, and sets its case, prefix space, chat template and padding. `own` has its files."""
    name = location.name
    # Without its files, transformers builds a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InvalidInput(f"The model {name} has no tokenizer files, such as tokenizer.json or vocab.txt.")
    if getattr(tokenizer, "do_lower_case", False) and may_restore_case and _is_cased(tokenizer.get_vocab()):
        # A head that somebody trained on lowercased text needs such text, however poorly the vocabulary fits it.
        has_head = any(re.search("For.*(Classification|Answering)", kind) for kind in config.architectures or [])
        if not (has_head and "do_lower_case" in own.fetch(get_tokenizer_config)):
            log.info("The vocabulary of %s has capital letters, so the texts are not lowercased", name)
            tokenizer = own.fetch(AutoTokenizer.from_pretrained, do_lower_case=False)
    if location.wants_prefix_space and _is_byte_level(tokenizer):
        tokenizer = own.fetch(AutoTokenizer.from_pretrained, add_prefix_space=True)
        tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True  # ModernBERT's class ignores the argument
    if location.chat_template:
        tokenizer.chat_template = location.chat_template
    if tokenizer.pad_token_id is None:  # as with most decoders
        if not (tokenizer.eos_token or tokenizer.unk_token):
            raise InvalidInput(f"The tokenizer of {name} has no padding token, and no end token to use as one.")
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if len(tokenizer) > (embeddings := getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)):
        raise InvalidInput(
            f"The model {name} has {len(tokenizer)} tokens in its tokenizer, but {embeddings} embeddings."
        )
    return tokenizer


def _is_byte_level(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.pre_tokenizer, ByteLevel)


def _is_cased(vocabulary: Mapping[str, int]) -> bool:
    words = [word for token in vocabulary if (word := token.lstrip("#\u2581")).isalpha()]
    return sum(word != word.lower() for word in words) > _CASED_SHARE * len(words)


def _looks_like_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def _check_folder(name: str, folder: Path) -> None:
    try:
        if (_looks_like_path(name) or folder.exists()) and not (folder / "config.json").is_file():
            problem = "is not a folder with a config.json" if folder.exists() else "does not exist"
            raise InvalidInput(f"The model {name} {problem}.")
    except PermissionError:
        raise InvalidInput(f"The model {name} cannot be reached by UID {os.geteuid()}.") from None
