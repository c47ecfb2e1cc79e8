"""Opens an exported model for `predict`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from finetune_api.base import is_bucket_url
from finetune_client.errors import ClientError, Unusable
from finetune_client.installation import require_trainer
from finetune_client.model_download import from_bucket

if TYPE_CHECKING:
    from finetune_trainer.predict import Predictor


def inputs_by_role(question: str | None, context: str | None, text: str | None, pair: str | None) -> dict[str, str]:
    given = {"question": question, "context": context, "text": text, "textPair": pair}
    return {role: value for role, value in given.items() if value is not None}


@contextlib.contextmanager
def opened(model: str, *, trust_remote_code: bool) -> Iterator["Predictor"]:
    """`model` is a folder or a bucket URL."""
    if not is_bucket_url(model) and not Path(model).expanduser().is_dir():
        raise Unusable(f"The model {model} does not exist, or is not a folder.")
    require_trainer("`finetune predict`")
    with contextlib.ExitStack() as stack:
        folder = Path(model).expanduser()
        if is_bucket_url(model):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finetune-"))) / "model"
            from_bucket(model, folder)
        from finetune_trainer.predict import Predictor
        from finetune_trainer.runtime.errors import ExplainedError, InvalidInput

        try:
            yield Predictor(folder, trust_remote_code=trust_remote_code)
        except InvalidInput as error:
            raise Unusable(str(error)) from None
        except ExplainedError as error:
            raise ClientError(str(error)) from None
