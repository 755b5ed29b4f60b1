"""A stand-in for the Hub, to which nothing is sent."""

import transformers
from huggingface_hub import HfApi


def route_uploads(monkeypatch, upload):
    """Has trainers make no repository, and call `upload` in the place of `upload_folder`."""

    def no_repository(trainer, *_, **__):
        vars(trainer).update(hub_model_id="nobody/nothing", push_in_progress=None)

    monkeypatch.setattr(transformers.Trainer, "init_hf_repo", no_repository)
    monkeypatch.setattr(HfApi, "upload_folder", upload)
    monkeypatch.setattr(transformers.trainer, "upload_folder", upload, raising=False)
