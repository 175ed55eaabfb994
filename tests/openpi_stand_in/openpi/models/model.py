import enum
from dataclasses import dataclass

ModelType = enum.Enum("ModelType", ["PI0"])


@dataclass
class Observation:
    images: dict
    image_masks: dict
    state: object
    tokenized_prompt: object

    @classmethod
    def from_dict(cls, batch):
        images = {name: frames / 127.5 - 1 for name, frames in batch["image"].items()}
        return cls(images, batch["image_mask"], batch["state"], batch.get("tokenized_prompt"))
