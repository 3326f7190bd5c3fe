"""The table of what a GPU must be able to run: a small model of each family, the layouts, and the full-size configs.

In configs and overrides, $NAME stands for a path that inputs.py makes, such as $pictures or $clip.
"""

from typing import NamedTuple

STEPS = 6
# Every family's config begins with this. The run ends with validation and a grid.
COMMON = f"""
data {{ url: "$pictures" image_size: 16 splits {{ train: 0.8 val: 0.1 test: 0.1 }} shuffle_samples: 64 threads: 1 }}
train {{ global_batch_size: 8 steps: {STEPS} threads: 1 }}
optimizer {{ lr: 2e-3 }}
ema {{ update_every: 2 update_after_step: 1 }}
validation {{ samples: 8 }}
grid {{ pictures: 2 }}
log {{ every_steps: 1 }}
parallel {{ bucket_mib: 0.25 timeout_s: 90 }}
"""


class Family(NamedTuple):
    name: str
    model: str  # The rest of its config.
    sample: tuple[str, ...] = ()  # The flags with which `sample` uses this model alone, if it can.
    has_grid: bool = True


# Attention heads are 32 wide, so that PyTorch takes the fused kernels that full-size models get.
_UNET = """dim: 16 dim_mults: [1, 2] num_resnet_blocks: 1 resnet_groups: 2 attn_heads: 2 attn_dim_head: 32
    init_cross_embed_kernel_sizes: [3, 7]"""
_IMAGEN_UNET = """dim: 16 dim_mults: [1, 2] num_resnet_blocks: 1 attn_heads: 2 attn_dim_head: 32 text_embed_dim: 32
    max_text_len: 16 attn_pool_num_latents: 4 layer_attns: [false, true] layer_cross_attns: [false, true]
    init_cross_embed_kernel_sizes: [3, 7]"""
_SAMPLER = "sampler { steps: 3 cond_scale: 2 }"
_PROMPT = "--prompt=a red circle"
_SMALL_PICTURE = "--upsample=$picture"

DECODER = Family(
    "decoder",
    f"""decoder {{
      unet {{ {_UNET} image_embed_dim: 32 cond_on_text_encodings: true text_embed_dim: 32 max_text_len: 16
              sparse_attn: true self_attn: [false, true] memory_efficient: true }}
      diffusion {{ prediction: v }}
      {_SAMPLER}
    }}
    encoder {{ clip: "$clip" }}""",
    (_PROMPT, "--image=$picture"),
)
PRIOR = Family(
    "prior",
    """prior {
      net { dim: 32 depth: 2 heads: 2 dim_head: 32 max_text_len: 16 attn_dropout: 0.1 ff_dropout: 0.1
             normformer: true }
      text_cond_drop_prob: 0.2
      image_cond_drop_prob: 0.2
      sampler { steps: 3 cond_scale: 2 best_of: 1 }
    }
    encoder { clip: "$clip" }""",
    (_PROMPT,),
    has_grid=False,
)
CLIP = Family(
    "CLIP",
    """clip {
      embed_dim: 32
      vision { width: 32 layers: 2 heads: 1 patch_size: 4 }
      text { width: 16 layers: 2 heads: 1 context_length: 16 }
    }""",
    has_grid=False,
)
UPSAMPLER = Family(
    "upsampler",
    f"""decoder {{
      unet {{ {_UNET} lowres_noise_cond: true self_cond: true }}
      upsampler {{ from_size: 8 crop_size: 12 blur_sigma: [0.4, 1] blur_kernel_size: [1, 5] }}
      diffusion {{ prediction: v learned_variance: false }}
      sampler {{ solver: dpm_solver steps: 3 }}
    }}""",
    (_SMALL_PICTURE,),
)
LATENT_DECODER = Family(
    "latent decoder",
    f"""decoder {{
      unet {{ {_UNET} image_embed_dim: 32 channels: 8 }}
      latent {{ stride: 2 }}
      diffusion {{ prediction: v }}
      {_SAMPLER}
    }}
    encoder {{ clip: "$clip" vae: "$vae" }}""",
    ("--image=$picture",),
)
VAE = Family(
    "VAE",
    """vae {
      discrete { num_tokens: 32 codebook_dim: 8 hidden_dim: 16 num_layers: 1 num_resnet_blocks: 1
                 kl_div_loss_weight: 0.01 }
    }""",
)
DALLE = Family(
    "DALL-E 1",
    """dalle {
      dim: 32 depth: 5 heads: 2 dim_head: 32 attn_types: [full, axial_row, axial_col, conv_like, sparse]
      num_text_tokens: 40 text_seq_len: 16 num_image_tokens: 32 image_fmap_size: 8
      shift_tokens: true rotary_emb: true sandwich_norm: true ff_dropout: 0.1 null_cond_prob: 0.2
      sampler { top_k: 8 cond_scale: 2 }
    }
    encoder { vae: "$vae" tokenizer: "$tokenizer" }""",
    (_PROMPT,),
)
IMAGEN = Family(
    "Imagen",
    f"""imagen {{
      unet {{ {_IMAGEN_UNET} use_linear_attn: true }}
      diffusion {{ pred_objective: v }}
      {_SAMPLER}
    }}
    encoder {{ t5: "$t5" }}""",
    (_PROMPT,),
)
ELUCIDATED_IMAGEN = Family(
    "elucidated Imagen",
    f"""imagen {{
      unet {{ {_IMAGEN_UNET} memory_efficient: true }}
      elucidated {{}}
      upsampler {{ from_size: 8 }}
      sampler {{ cond_scale: 2 }}
    }}
    encoder {{ t5: "$t5" }}""",
    (_PROMPT, _SMALL_PICTURE),
)
DIT = Family(
    "diffusion transformer",
    f"""dit {{
      transformer {{ num_layers: 3 num_attention_heads: 3 attention_head_dim: 32 in_channels: 8 caption_channels: 32
                     max_text_len: 16 use_additional_conditions: true }}
      latent {{ stride: 2 }}
      diffusion {{ prediction: flow logit_normal {{}} }}
      repa {{ hidden_dim: 32 feature_dim: 32 image_size: 56 }}
      {_SAMPLER}
    }}
    encoder {{ t5: "$t5" vae: "$vae" dinov2: "$dinov2" }}""",
    (_PROMPT,),
)
FAMILIES = (DECODER, PRIOR, CLIP, UPSAMPLER, LATENT_DECODER, VAE, DALLE, IMAGEN, ELUCIDATED_IMAGEN, DIT)


class Layout(NamedTuple):
    name: str
    ranks: int
    overrides: tuple[str, ...] = ()
    rounds_to_16_bits: bool = False


ZERO_3 = Layout("ZeRO-3", 2, ("parallel.zero_stage=3",))
TWO_STAGES = Layout("2 pipeline stages", 2, ("parallel.pipeline_stages=2",))
LAYOUTS = (
    Layout("micro-batches and recomputation", 1, ("train.micro_batch_size=2", "parallel.recompute=true")),
    Layout("offload to the host", 1, ("parallel.offload=cpu",)),
    Layout("ZeRO-3 with offload to the disk", 1, ("parallel.zero_stage=3", "parallel.offload=disk")),
    Layout("data parallel", 2),
    Layout("ZeRO-1", 2, ("parallel.zero_stage=1",)),
    Layout("ZeRO-2 with micro-batches", 2, ("parallel.zero_stage=2", "train.micro_batch_size=2")),
    ZERO_3,
    Layout("ZeRO-3 with offload to the host", 2, ("parallel.zero_stage=3", "parallel.offload=cpu")),
    Layout("gradients reduced in 16 bits", 2, ("parallel.reduce_in_16_bits=true",), rounds_to_16_bits=True),
    TWO_STAGES,
    Layout("3 pipeline stages", 3, ("parallel.pipeline_stages=3",)),
    Layout("4 pipeline stages", 4, ("parallel.pipeline_stages=4",)),
    Layout("2 pipeline stages with ZeRO-1", 4, ("parallel.pipeline_stages=2", "parallel.zero_stage=1")),
    Layout("ZeRO-3 with shard_ranks=2", 4, ("parallel.zero_stage=3", "parallel.shard_ranks=2")),
    Layout("ZeRO-3 with uneven shares", 3, ("parallel.zero_stage=3", "train.micro_batch_size=2")),
)
# With train.bitwise, each of these must give the bits of one rank.
BITWISE = ("train.bitwise=true", "train.micro_batch_size=1")
BITWISE_LAYOUTS = (
    Layout("ZeRO-3", 1, ("parallel.zero_stage=3",)),
    Layout("data parallel", 2),
    Layout("ZeRO-3", 3, ("parallel.zero_stage=3",)),
    Layout("ZeRO-1 with shard_ranks=2", 4, ("parallel.zero_stage=1", "parallel.shard_ranks=2")),
)


class FullSize(NamedTuple):
    """A config of configs/, with a batch of at most two micro-batches and encoders of one layer."""

    config: str
    overrides: tuple[str, ...]
    scaled_down: tuple[str, ...]  # What a rehearsal adds.
    stage: str = ""


FULL_SIZE = (
    FullSize(
        "decoder_64px",
        ("train.global_batch_size=64", "encoder.clip=$wide_clip"),
        ("decoder.unet.dim=8", "decoder.unet.num_resnet_blocks=0", "decoder.unet.cond_dim=8", "data.image_size=16"),
    ),
    FullSize("prior_vit_l14", ("encoder.clip=$wide_clip",), ("prior.net.depth=1", "prior.net.ff_mult=1")),
    FullSize(
        "upsampler_256px",
        ("train.global_batch_size=128",),
        ("decoder.unet.dim=8", "decoder.unet.num_resnet_blocks=0", "decoder.upsampler.crop_size=16"),
    ),
    FullSize(
        "dalle_256px",
        ("train.global_batch_size=32",),
        ("vae.discrete.hidden_dim=8", "vae.discrete.codebook_dim=8", "data.image_size=16"),
        stage="vae",
    ),
    FullSize(
        "dalle_256px",
        ("train.global_batch_size=8", "encoder.vae=$wide_vae"),
        ("dalle.dim=16", "dalle.depth=1", "dalle.heads=1", "dalle.attn_types=axial_row", "dalle.text_seq_len=8"),
        stage="dalle",
    ),
    FullSize(
        "imagen_256px",
        ("train.global_batch_size=16", "encoder.t5=$wide_t5"),
        ("imagen.unet.dim=8", "imagen.unet.num_resnet_blocks=0", "data.image_size=16"),
        stage="base",
    ),
    FullSize(
        "imagen_256px",
        ("train.global_batch_size=16", "encoder.t5=$wide_t5"),
        ("imagen.unet.dim=8", "imagen.unet.num_resnet_blocks=0", "imagen.upsampler.crop_size=16"),
        stage="upsampler",
    ),
    # On pixels, of which an image of 64 has as many as one of 512 has latents.
    FullSize(
        "dit_512px",
        (
            "train.global_batch_size=16",
            "encoder.t5=$wide_t5",
            "dit.transformer.caption_channels=1024",
            "dit.latent=",
            "encoder.vae=",
            "data.image_size=64",
            "data.buckets=",
        ),
        ("dit.transformer.num_layers=1", "dit.transformer.num_attention_heads=1", "data.image_size=16"),
    ),
)
