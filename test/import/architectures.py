"""Small models of many kinds, from the libraries that people take them from."""

import timm
import torch
import torchvision
import transformers as hf
from driver import BATCH
from torch import nn

WORDS = 50
DECODER = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}


def text(step):
    tokens = torch.randint(3, WORDS, (BATCH, 7 + step))
    return (), {"input_ids": tokens, "labels": tokens.clone()}


def masked_text(step):
    kwargs = text(step)[1]
    mask = torch.ones_like(kwargs["labels"])
    mask[::2, -2:] = 0
    return (), kwargs | {"attention_mask": mask}


def images(_step):
    return (torch.randn(BATCH, 3, 32, 32),), {}


def series(_step):
    return (torch.randn(BATCH, 5, 3),), {}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        block = torchvision.ops.Conv2dNormActivation
        self.down = nn.ModuleList(
            block(a, b, activation_layer=nn.SiLU) for a, b in [(3, 4), (4, 8)]
        )
        self.grow = nn.ConvTranspose2d(8, 4, 2, 2)
        self.up = block(12 + 4, 3, norm_layer=lambda n: nn.GroupNorm(1, n), activation_layer=None)

    def forward(self, x):
        fine = self.down[0](x)
        coarse = self.down[1](nn.functional.avg_pool2d(fine, 2))
        smooth = nn.functional.interpolate(coarse, scale_factor=2.0, mode="bilinear")
        return self.up(torch.cat([fine, self.grow(coarse), smooth], 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 6, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(12, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def resnet():
    """ReLU's kink and the pool's ties would turn a rounding error into another gradient."""
    return timm.models.ResNet(
        timm.models.resnet.BasicBlock,
        (1, 1, 1, 1),
        num_classes=3,
        channels=(4, 4, 8, 8),
        act_layer=nn.SiLU,
        replace_stem_pool=True,
        output_stride=8,
    )


def vision_transformer():
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 24, num_classes=3)
    nn.init.normal_(model.heads.head.weight, std=0.1)
    return model


def gpt2():
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = hf.GPT2Config(
        vocab_size=WORDS, n_embd=16, n_layer=2, n_head=2, n_positions=32, use_cache=False, **rates
    )
    return hf.GPT2LMHeadModel(config)


def bert():
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    return hf.BertForMaskedLM(hf.BertConfig(**DECODER, **rates, max_position_embeddings=32))


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(
        vocab_size=WORDS, **sizes, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False
    )
    return hf.T5ForConditionalGeneration(config)


# For each: what builds it, what makes a batch, and the modules that become units.
ARCHITECTURES = {
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
        text,
        "LlamaDecoderLayer",
    ),
    "qwen3": (
        lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=4)),
        masked_text,
        "model.layers.*",
    ),
    "gpt2": (gpt2, text, "GPT2Block"),
    "neox": (lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**DECODER)), text, "GPTNeoXLayer"),
    "bert": (bert, masked_text, "BertLayer"),
    "t5": (t5, text, "T5Block"),
    "vit": (vision_transformer, images, "EncoderBlock"),
    "swin": (
        lambda: timm.models.SwinTransformer(
            32,
            4,
            num_classes=3,
            embed_dim=8,
            depths=(2,),
            num_heads=(2,),
            window_size=4,
            drop_path_rate=0,
        ),
        images,
        "SwinTransformerBlock",
    ),
    "resnet": (resnet, images, "BasicBlock"),
    "convnext": (
        lambda: timm.models.ConvNeXt(
            num_classes=3, depths=(1, 1, 1, 1), dims=(4, 4, 8, 8), ls_init_value=0.5
        ),
        images,
        "ConvNeXtBlock",
    ),
    "unet": (UNet, images, "down.*"),
    "lstm": (Recurrent, series, "LSTM"),
}
