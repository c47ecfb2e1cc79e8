"""The model that the tests train. Run as a script, this fetches it for tests that have no network."""

from huggingface_hub import hf_hub_download, try_to_load_from_cache

NAME = "google/bert_uncased_L-2_H-128_A-2"
FILES = ["config.json", "model.safetensors", "vocab.txt"]


def folder():
    paths = [try_to_load_from_cache(NAME, file) or hf_hub_download(NAME, file) for file in FILES]
    return paths[0].removesuffix("/config.json")


if __name__ == "__main__":
    folder()
