"""Tiny random instances of real pipeline classes, built offline. Each preset has a builder of its name."""

import diffusers
import torch
import transformers
from tokenizers import pre_tokenizers

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
WIDTH = 16
LANGUAGE_MODEL = {
    "vocab_size": 300,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,  # The default is too small for a prompt to show in the picture.
}
VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
    "block_out_channels": (4,) * 3,
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 1,
    "mid_block_add_attention": False,
}


def save(name, folder):
    torch.manual_seed(0)
    globals()[name]().save_pretrained(folder)
    return str(folder)


def vocabulary(tokens):
    return {token: number for number, token in enumerate(tokens)}


def qwen_tokenizer():
    """One token per byte, as in every tokenizer here."""
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary([*BYTES, "<|endoftext|>"]), merges=[])
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def clip(model_class, **tokens):
    words = ["<|startoftext|>", "<|endoftext|>", *BYTES, *(f"{byte}</w>" for byte in BYTES)]
    tokenizer = transformers.CLIPTokenizer(vocabulary(words), merges=[], model_max_length=77, **tokens)
    sizes = LANGUAGE_MODEL | {"vocab_size": len(words), "projection_dim": WIDTH}
    return tokenizer, model_class(transformers.CLIPTextConfig(**sizes, bos_token_id=0, eos_token_id=1))


def unet(**extra):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **extra,
    )


def sdxl():
    tokenizer, encoder = clip(transformers.CLIPTextModel)
    tokenizer_2, encoder_2 = clip(transformers.CLIPTextModelWithProjection, pad_token="!")
    denoiser = unet(
        cross_attention_dim=2 * WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + WIDTH,
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_schedule="scaled_linear", beta_start=0.001, beta_end=0.002
    )
    vae = diffusers.AutoencoderKL(**VAE)
    return diffusers.StableDiffusionXLPipeline(
        vae, encoder, encoder_2, tokenizer, tokenizer_2, denoiser, scheduler
    )


def sd():
    return diffusers.StableDiffusionPipeline(**guarded().components | {"safety_checker": None})


def controlnet(name):
    """For the pipeline of that name. As in training, its last layers begin at zero."""
    torch.manual_seed(0)
    pipe = globals()[name]()
    if hasattr(pipe, "unet"):
        return diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(4, 4, 4))
    cls = diffusers.FluxControlNetModel if "flux" in name else diffusers.QwenImageControlNetModel
    return cls.from_config(pipe.transformer.config)


def flux1():
    """FLUX.1 dev: embedded guidance, and token positions without a batch dimension."""
    tokenizer, encoder = clip(transformers.CLIPTextModel)
    t5 = transformers.T5Config(vocab_size=300, d_model=WIDTH, d_kv=4, d_ff=WIDTH, num_layers=1, num_heads=1)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 4, 8),
    )
    pieces = [(piece, 0.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]]
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL(**VAE, shift_factor=0.1),
        encoder,
        tokenizer,
        transformers.T5EncoderModel(t5),
        transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
        transformer,
    )


def kontext():
    return diffusers.FluxKontextPipeline(**flux1().components)


def pix2pix():
    """An editor that has no `encode_prompt` and takes no size."""
    tokenizer, encoder = clip(transformers.CLIPTextModel)
    denoiser = unet(cross_attention_dim=WIDTH, in_channels=8)
    scheduler = diffusers.EulerAncestralDiscreteScheduler()
    return diffusers.StableDiffusionInstructPix2PixPipeline(
        diffusers.AutoencoderKL(**VAE), encoder, tokenizer, denoiser, scheduler, None, None
    )


def flux2_klein():
    # The pipeline reads layers 9, 18 and 27.
    config = transformers.Qwen3Config(**LANGUAGE_MODEL | {"num_hidden_layers": 27}, head_dim=4)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=3 * WIDTH,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    return diffusers.Flux2KleinPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKLFlux2(**VAE),
        transformers.Qwen3ForCausalLM(config),
        qwen_tokenizer(),
        transformer,
        is_distilled=True,
    )


def z_image_turbo():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=1,
        n_kv_heads=1,
        cap_feat_dim=WIDTH,
        axes_dims=[8, 12, 12],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    return diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL(**VAE, shift_factor=0.1),
        transformers.Qwen3Model(transformers.Qwen3Config(**LANGUAGE_MODEL, head_dim=4)),
        qwen_tokenizer(),
        transformer,
    )


def qwen_parts():
    tokenizer = qwen_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE_MODEL | {"rope_parameters": rope, "bos_token_id": 256, "eos_token_id": 256},
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": WIDTH,
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
        vision_start_token_id=tokenizer.convert_tokens_to_ids("<|vision_start|>"),
        vision_end_token_id=tokenizer.convert_tokens_to_ids("<|vision_end|>"),
    )
    return {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": diffusers.AutoencoderKLQwenImage(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 1, 1],
            num_res_blocks=1,
            temperal_downsample=[False, False],
            latents_mean=[0.0] * 4,
            latents_std=[1.0] * 4,
        ),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "tokenizer": tokenizer,
        "transformer": diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=1,
            attention_head_dim=16,
            num_attention_heads=1,
            joint_attention_dim=WIDTH,
            axes_dims_rope=(8, 4, 4),
        ),
    }


def qwen_image():
    return diffusers.QwenImagePipeline(**qwen_parts())


def keen(pipe, gain):
    """Its latents then show a control picture above the noise of their sampling."""
    pipe.vae.quant_conv.weight.data[:4] *= gain
    return pipe


def qwen_image_keen():
    return keen(qwen_image(), 100)


def flux1_keen():
    return keen(flux1(), 10)


def qwen_image_edit():
    """Needs torchvision."""
    processor = transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        tokenizer=qwen_tokenizer(),
        video_processor=transformers.Qwen2VLVideoProcessor(),
    )
    parts = qwen_parts()
    # Sharper and louder attention, so that the picture shows the positions that the text encoder used.
    for layer in parts["text_encoder"].model.language_model.layers:
        layer.self_attn.q_proj.weight.data *= 5
    parts["transformer"].transformer_blocks[0].attn.add_v_proj.weight.data *= 10
    return diffusers.QwenImageEditPlusPipeline(**parts, processor=processor)


def sana_sprint():
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    vae = diffusers.AutoencoderDC(
        latent_channels=4,
        encoder_block_out_channels=(12,) * 3,
        decoder_block_out_channels=(12,) * 3,
        encoder_layers_per_block=(1,) * 3,
        decoder_layers_per_block=(1,) * 3,
        encoder_qkv_multiscales=((),) * 3,
        decoder_qkv_multiscales=((),) * 3,
    )
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=4,
        num_cross_attention_heads=2,
        cross_attention_head_dim=4,
        cross_attention_dim=8,
        caption_channels=WIDTH,
        guidance_embeds=True,
    )
    return diffusers.SanaSprintPipeline(
        transformers.GemmaTokenizer(vocab=vocabulary(words), merges=[]),
        transformers.Gemma2Model(transformers.Gemma2Config(**LANGUAGE_MODEL, head_dim=4)),
        vae,
        transformer,
        diffusers.SCMScheduler(),
    )


def guarded():
    """Stable Diffusion with a safety checker that objects to everything."""
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    tokenizer, encoder = clip(transformers.CLIPTextModel)
    vision = LANGUAGE_MODEL | {"image_size": 8, "patch_size": 4}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision, projection_dim=4))
    checker.concept_embeds_weights.fill_(-2)
    return diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**VAE),
        encoder,
        tokenizer,
        unet(cross_attention_dim=WIDTH),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        checker,
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
    )
