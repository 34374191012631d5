"""The parity README's arithmetic with no shortcut: whole sequences, dense masks and 3D convolutions."""

import torch
import torch.nn.functional as F


class Plain:
    def __init__(self, config, weights):
        self.config, self.weights = config, {name: tensor.float() for name, tensor in weights.items()}

    def apply(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        if weight.ndim == 2:
            return F.linear(x, weight, bias)
        return (F.conv2d if weight.ndim == 4 else F.conv3d)(x, weight, bias, padding="same")

    def group_norm(self, name, x):
        eps = 1e-6 if name.startswith("vae") else 1e-5
        return F.group_norm(x, 32, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], eps)

    def rms(self, name, x):
        mean_square = x.square().mean(-1, keepdim=True)
        return x * (mean_square + self.config["rms_norm_eps"]).rsqrt() * self.weights[f"{name}.weight"]

    def mlp(self, name, x):
        plain, gate = self.apply(f"{name}.gate_and_up_proj", x).chunk(2, -1)
        return self.apply(f"{name}.down_proj", plain * F.silu(gate))

    def decoder(self, x, grids=(), spans=()):
        config, length, dim = self.config, len(x), self.config["attention_head_dim"]
        yx, mask = torch.arange(length).repeat(2, 1), torch.ones(length, length).tril().bool()
        for start, rows, columns in grids:
            cells = torch.arange(rows * columns)
            yx[0, start + cells] = start + (len(cells) - rows) // 2 + cells // columns
            yx[1, start + cells] = start + (len(cells) - columns) // 2 + cells % columns
        for start, stop in spans:
            mask[start:stop, start:stop] = True
        angles = torch.stack([yx[j % 2] * config["rope_theta"] ** (-2 * j / dim) for j in range(dim // 2)], 1)

        def turn(heads):
            turned = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
            return torch.cat([turned.real, turned.imag], -1)

        for index in range(config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            qkv = self.apply(f"{layer}.self_attn.qkv_proj", self.rms(f"{layer}.input_layernorm", x))
            qkv = qkv.view(length, config["num_key_value_heads"], -1, dim).permute(1, 2, 0, 3)
            queries = self.rms(f"{layer}.self_attn.query_layernorm", turn(qkv[:, :-2]))
            keys = self.rms(f"{layer}.self_attn.key_layernorm", turn(qkv[:, -2:-1]))
            shares = (queries @ keys.mT / dim**0.5).masked_fill(~mask, -torch.inf).softmax(-1)
            x = x + self.apply(
                f"{layer}.self_attn.o_proj", (shares @ qkv[:, -1:]).permute(2, 0, 1, 3).flatten(1)
            )
            normed = self.rms(f"{layer}.post_attention_layernorm", x)
            odds = self.apply(f"{layer}.mlp.gate.wg", normed).softmax(-1)
            odds *= odds >= odds.topk(config["moe_topk"][index]).values[:, -1:]
            x = x + self.mlp(f"{layer}.mlp.shared_mlp", normed)
            for expert, share in enumerate((odds / odds.sum(-1, keepdim=True)).T):
                x = x + share[:, None] * self.mlp(f"{layer}.mlp.experts.{expert}", normed)
        return x

    def next_token(self, ids):
        hidden = self.decoder(self.weights["model.wte.weight"][ids])[-1]
        return int(self.apply("lm_head", self.rms("model.ln_f", hidden)).argmax())

    def time(self, name, t):
        angles = t * 10000 ** (-torch.arange(128) / 128)
        first = self.apply(f"{name}.mlp.0", torch.cat([angles.cos(), angles.sin()]))
        return self.apply(f"{name}.mlp.2", F.gelu(first))

    def timed_block(self, name, x, time):
        scale, shift = self.apply(f"{name}.emb_layers.1", F.silu(time))[:, None, None].chunk(2)
        y = self.apply(f"{name}.in_layers.2", F.silu(self.group_norm(f"{name}.in_layers.0", x)))
        y = self.apply(
            f"{name}.out_layers.3", F.silu(self.group_norm(f"{name}.out_layers.0", y) * (1 + scale) + shift)
        )
        return y + (x if x.shape == y.shape else self.apply(f"{name}.skip_connection", x))

    def velocity(self, ids, latents, t):
        """`ids` end with <timestep> and the image's placeholders."""
        x, (_, _, rows, columns) = self.weights["model.wte.weight"][list(ids)], latents.shape
        start = len(ids) - rows * columns
        maps = self.apply("patch_embed.model.0", latents)
        x[start:] = self.timed_block("patch_embed.model.1", maps, self.time("time_embed", t))[0].flatten(1).T
        x[start - 1] = self.time("timestep_emb", t)
        maps = self.decoder(x, [(start, rows, columns)], [(start, len(ids))])[start:].T.reshape(
            1, -1, rows, columns
        )
        maps = self.timed_block("final_layer.model.0", maps, self.time("time_embed_2", t))
        return self.apply("final_layer.model.1.2", F.silu(self.group_norm("final_layer.model.1.0", maps)))

    def vae_block(self, name, x):
        y = self.apply(f"{name}.conv1", F.silu(self.group_norm(f"{name}.norm1", x)))
        return x + self.apply(f"{name}.conv2", F.silu(self.group_norm(f"{name}.norm2", y)))

    def vae_middle(self, name, x):
        x = self.vae_block(f"{name}.block_1", x)
        normed = self.group_norm(f"{name}.attn_1.norm", x)
        q, k, v = (self.apply(f"{name}.attn_1.{part}", normed)[0].flatten(1) for part in "qkv")
        attended = v @ (k.T @ q / len(q) ** 0.5).softmax(0)
        return self.vae_block(
            f"{name}.block_2", x + self.apply(f"{name}.attn_1.proj_out", attended.view_as(x))
        )

    def encode(self, pixels):
        def fold(x, time):
            _, channels, frames, height, width = x.shape
            cells = x.reshape(channels, frames // time, time, height // 2, 2, width // 2, 2)
            return cells.permute(2, 4, 6, 0, 1, 3, 5).flatten(0, 3)[None]

        def plus_averaged(y, x):
            return y + x.unflatten(1, (y.shape[1], -1)).mean(2)

        x = self.apply("vae.encoder.conv_in", pixels[None, :, None].repeat(1, 1, 4, 1, 1))
        for level, time in enumerate((1, 1, 2, 2, None)):
            for block in range(self.config["vae"]["layers_per_block"]):
                x = self.vae_block(f"vae.encoder.down.{level}.block.{block}", x)
            if time:
                x = plus_averaged(
                    fold(self.apply(f"vae.encoder.down.{level}.downsample.conv", x), time), fold(x, time)
                )
        x = self.vae_middle("vae.encoder.mid", x)
        y = self.apply("vae.encoder.conv_out", F.silu(self.group_norm("vae.encoder.norm_out", x)))
        return plus_averaged(y, x)[0, :, 0]

    def decode(self, latents):
        def plus_repeated(name, x):
            y = self.apply(name, x)
            return y + x.repeat_interleave(y.shape[1] // x.shape[1], 1)

        x = plus_repeated("vae.decoder.conv_in", latents[:, :, None] / self.config["vae"]["scaling_factor"])
        x = self.vae_middle("vae.decoder.mid", x)
        for level, time in enumerate((2, 2, 1, 1, None)):
            for block in range(self.config["vae"]["layers_per_block"] + 1):
                x = self.vae_block(f"vae.decoder.up.{level}.block.{block}", x)
            if time:
                frames, height, width = x.shape[2:]
                cells = plus_repeated(f"vae.decoder.up.{level}.upsample.conv", x)[0].unflatten(
                    0, (time, 2, 2, -1)
                )
                x = cells.permute(3, 4, 0, 5, 1, 6, 2).reshape(1, -1, frames * time, height * 2, width * 2)
        return self.apply("vae.decoder.conv_out", F.silu(self.group_norm("vae.decoder.norm_out", x)))[
            0, :, -1
        ]
