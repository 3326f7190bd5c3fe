"""imagen-pytorch loads a cascade and an elucidated model that we trained and exported, and draws the same.

ci/round_trip runs it as: tools/peer/python tools/peer/round_trip_imagen.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import originals  # noqa: F401
from recording import pattern
from round_trip_common import SAMPLING, compare, export, load_as_documented, noise_from, run, sample

STEPS = 4
SHARED = f"""
    imagen {{
      unet {{ dim: 8 dim_mults: [1, 2] attn_heads: 2 text_embed_dim: 512 max_text_len: 6 attn_pool_num_latents: 2 }}
      sampler {{ steps: {STEPS} cond_scale: 2 dynamic_thresholding_percentile: 0.9 }}
    }}
    encoder {{ t5: "google-t5/t5-small" }}
    data {{ url: "builtin:shapes" image_size: 8 }}
    train {{ global_batch_size: 4 steps: 20 }}
    optimizer {{ lr: 2e-3 }}
    validation {{ samples: 0 }}
    grid {{ pictures: 0 }}
"""
CASCADE = """
    stage { name: "base" config { imagen { diffusion { pred_objective: v } } } }
    stage { name: "upsampler" config {
      imagen {
        unet { memory_efficient: true layer_attns: false use_linear_attn: true }
        diffusion { pred_objective: x_start noise_schedule: linear }
        upsampler { from_size: 8 sample_noise_level: 0.1 }
      }
      data { image_size: 16 }
    } }
"""
ELUCIDATED = 'stage { name: "base" config { imagen { elucidated { sigma_max: 40 sigma_data: 0.4 } } } }'


def check(folder: Path, name: str, stages: str) -> None:
    (folder / f"{name}.textproto").write_text(f"all {{ {SHARED} }} {stages}")
    run("train", f"--config={folder}/{name}.textproto", f"--output_dir={folder}/{name}")
    model = load_as_documented(export(folder / name, folder / f"{name}.safetensors"))
    text = pattern("text", [2, 4, 512])
    np.save(folder / "text.npy", text.numpy())
    draws = [("start", 0), *(("step", index) for index in range(STEPS))]
    sources = [SAMPLING.fork(purpose).fork(index) for purpose, index in draws]
    sources += [SAMPLING.fork(16).fork(purpose).fork(index) for purpose, index in [("lowres", 0), *draws]]
    with noise_from(sources):
        theirs = model.sample(text_embeds=text, cond_scale=2, use_tqdm=False)
    compare(name, sample(folder / name, f"--text_encodings={folder}/text.npy"), theirs)


if __name__ == "__main__":
    check(Path(sys.argv[1]), "imagen", CASCADE)
    check(Path(sys.argv[1]), "elucidated", ELUCIDATED)
