model:
  base_learning_rate: 4.5e-06
  params:
    ddconfig:
      attn_resolutions:
      - 8
      ch: 32
      ch_mult:
      - 1
      - 1
      double_z: false
      dropout: 0.0
      in_channels: 3
      num_res_blocks: 1
      out_ch: 3
      resolution: 16
      z_channels: 6
    embed_dim: 4
    lossconfig:
      target: taming.modules.losses.vqperceptual.DummyLoss
    n_embed: 12
  target: taming.models.vqgan.VQModel
