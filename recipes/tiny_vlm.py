"""Tiny vision-language models and their processors, made from configs, and pictures for them."""

import io
import random
from typing import Any

import transformers as tf
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

KINDS = ("llava", "qwen2_vl", "idefics3")
COLOURS = ("red", "green", "blue", "yellow")

_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 2}


def picture(colour: str, width: int, height: int, form: str = "PNG") -> bytes:
    """A disc of one colour on grey."""
    image, content = Image.new("RGB", (width, height), "grey"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((2, 2, width - 2, height - 2), colour)
    image.save(content, form)
    return content.getvalue()


def questions(count: int, sides: tuple[int, int] = (16, 64), form: str = "PNG") -> list[Any]:
    """Conversations about none, one or two pictures."""
    rows, draw = [], random.Random(0)
    for number in range(count):
        colours = draw.choices(COLOURS, k=(1, 2, 1, 0)[number % 4])
        asked = [*[{"type": "image"}] * len(colours), {"type": "text", "text": "Which colours?"}]
        answer = [{"type": "text", "text": " and ".join(colours) or "none"}]
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        images = [picture(c, draw.randint(*sides), draw.randint(*sides), form) for c in colours]
        rows.append({"messages": messages, "images": [{"bytes": each} for each in images]})
    return rows


def build(kind: str, side: int = 16) -> tuple[Any, Any]:
    """A processor and a model with random weights. `side` scales the pictures that they take."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    backend.add_special_tokens(["<turn>", "<end>", "<pad>", "<image>", "<global-img>", *tiles])
    backend.add_special_tokens(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>"])
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>"
    )
    special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": tokenizer.pad_token_id}
    text = {"vocab_size": 288, "num_key_value_heads": 2, **_SIZES, **_HEADS, **special}
    tf.set_seed(0)
    return {"llava": _llava, "qwen2_vl": _qwen2_vl, "idefics3": _idefics3}[kind](
        tokenizer, text, side
    )


def _llava(tokenizer: Any, text: dict[str, Any], side: int) -> tuple[Any, Any]:
    """Every picture is cropped to one size."""
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)
    template = _TEMPLATE.replace("IMAGE", "<image>")
    processor = tf.LlavaProcessor(images, tokenizer, side // 2, "default", template, "<image>", 1)
    vision = tf.CLIPVisionConfig(image_size=side, patch_size=side // 2, **_SIZES, **_HEADS)
    config = tf.LlavaConfig(
        vision_config=vision,
        text_config=tf.LlamaConfig(**text),
        image_token_index=processor.image_token_id,
        vision_feature_layer=-1,
    )
    return processor, tf.LlavaForConditionalGeneration(config)


def _qwen2_vl(tokenizer: Any, text: dict[str, Any], side: int) -> tuple[Any, Any]:
    """A picture keeps its shape, and its tokens have positions in three dimensions."""
    pixels = {"shortest_edge": side**2, "longest_edge": 9 * side**2}
    images = tf.Qwen2VLImageProcessorPil(size=pixels, patch_size=side // 4)
    template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|>")
    processor = _WithoutVideo(images, tokenizer, chat_template=template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    config = tf.Qwen2VLConfig(
        text_config={**text, "rope_parameters": rope},
        vision_config={**vision, "patch_size": side // 4},
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
    )
    return processor, tf.Qwen2VLForConditionalGeneration(config)


class _WithoutVideo(tf.Qwen2VLProcessor):
    """Its processor for videos would need torchvision."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids(
            [self.image_token, self.video_token]
        )
        tf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def _idefics3(tokenizer: Any, text: dict[str, Any], side: int) -> tuple[Any, Any]:
    """A picture is cut into tiles."""
    sizes = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    template = _TEMPLATE.replace("IMAGE", "<image>")
    processor = tf.Idefics3Processor(tf.Idefics3ImageProcessorPil(**sizes), tokenizer, 4, template)
    config = tf.Idefics3Config(
        vision_config={"image_size": side, "patch_size": side // 4, **_SIZES, **_HEADS},
        text_config={"model_type": "llama", **text},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return processor, tf.Idefics3ForConditionalGeneration(config)
