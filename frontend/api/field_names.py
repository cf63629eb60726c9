"""What Tercet knows of the request fields of other servers and clients."""

from typing import Any

from tercet.core.protocol.params import SamplingParams


def _names(text: str) -> list[str]:
    return text.split()


# The names in a group mean the same, so a route that takes one of them takes them all.
SYNONYM_GROUPS = [
    _names("max_tokens max_new_tokens max_completion_tokens max_output_tokens n_predict num_predict"),
    _names("min_tokens min_new_tokens"),
    _names("n num_return_sequences n_cmpl"),
    _names("seed random_seed sampling_seed"),
    _names("stop stop_sequences stopping_strings"),
    _names("include_stop_str_in_output no_stop_trim"),
    _names("repetition_penalty repeat_penalty rep_pen"),
    _names("typical_p typical typ_p"),
    _names("tfs tfs_z"),
    _names("nsigma top_n_sigma"),
    _names("mirostat_mode mirostat"),
    _names("dry_range dry_penalty_last_n"),
    _names("truncate_prompt_tokens truncate"),
    _names("enable_thinking think"),
    _names("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens"),
    _names("grammar grammar_string"),
    _names("regex regex_pattern"),
]
SYNONYMS = {name: group for group in SYNONYM_GROUPS for name in group}

# Fields that change a result. A route that does not take one of them refuses it.
SETTINGS = {
    # Those of Tercet's own routes.
    *SamplingParams.__struct_fields__,
    *SYNONYMS,
    *_names("prompt messages input inputs instructions system documents echo details return_full_text do_sample"),
    *_names("response_format json_schema format ebnf output_format guided_whitespace_pattern"),
    *_names("guided_json guided_regex guided_choice guided_grammar top_logprobs top_n_tokens adapter_id"),
    *_names("tools tool_choice parallel_tool_calls chat_template chat_template_kwargs truncation"),
    *_names("reasoning reasoning_effort include_reasoning separate_reasoning thinking"),
    *_names("add_special_tokens split_special_tokens return_token_ids return_tokens_as_token_ids"),
    # OpenAI's and OpenRouter's.
    *_names("suffix functions function_call audio modalities web_search_options search_parameters store moderation"),
    *_names("function web_search truncate_for_context_length"),
    # The keys of `structured_outputs`, put at the top of a body.
    *_names("json json_object json_mode choice whitespace_pattern disable_any_whitespace"),
    # vLLM's, SGLang's and TensorRT-LLM's.
    *_names("guided_decoding structural_tag prompt_embeds input_embeds input_ids logprob_token_ids logits_processor"),
    *_names("multi_modal_data mm_processor_kwargs media_io_kwargs kv_transfer_params vllm_xargs repetition_detection"),
    *_names("lora_path lora_request lora_name image_data audio_data video_data custom_logit_processor stop_regex"),
    *_names("return_logprob top_logprobs_num token_ids_logprob return_hidden_states stream_reasoning"),
    *_names("thinking_budget max_thinking_tokens reasoning_budget beam_width beam_size top_p_min top_p_decay"),
    # llama.cpp's and Ollama's.
    *_names("n_probs post_sampling_probs min_keep samplers dynatemp_range penalize_nl penalize_newline lora"),
    *_names("n_indent t_max_predict_ms return_tokens grammar_lazy grammar_triggers preserved_tokens"),
    *_names("reasoning_format thinking_forced_open parse_tool_calls adaptive_target system_prompt template images"),
    # Those of Aphrodite, KoboldCpp, TabbyAPI and text-generation-webui.
    *_names("skew sampler_priority sampler_order sampler_seed stop_sequence temp min_temp max_temp temp_exponent"),
    *_names("dynamic_temperature dynatemp_low dynatemp_high token_healing add_bos_token ban_eos_token"),
    *_names("banned_tokens banned_strings custom_token_bans rep_pen_range rep_pen_slope repetition_penalty_range"),
    *_names("penalty_range repetition_range repetition_decay truncation_length cfg_scale negative_prompt"),
    *_names("instruction_template chat_template_args template_vars response_prefix gbnf lark schema"),
    # Those of transformers, TGI and Bedrock.
    *_names("max_length min_length max_gen_len max_tokens_to_sample max_time num_beams num_beam_groups"),
    *_names("diversity_penalty penalty_alpha encoder_repetition_penalty encoder_no_repeat_ngram_size guidance_scale"),
    *_names("bad_words_ids force_words_ids suppress_tokens begin_suppress_tokens sequence_bias constraints"),
    *_names("eos_token_id stop_strings stop_words renormalize_logits watermark watermarking_config"),
    *_names("tool_prompt guideline image image_url video adapter adapters lora_id stop_tokens stop_token"),
    *_names("eos_token bos_token"),
    # Those of servers for embeddings, ranking and speech.
    *_names("top_n max_tokens_per_doc max_tokens_per_query max_chunks_per_doc relevant_spans"),
    *_names("embedding_types embd_normalize return_multivector return_embeddings return_sparse"),
    *_names("chunking_strategy chunking_strategy[type] max_speakers num_speakers"),
    *_names("truncation_direction truncation_strategy max_input_tokens max_query_tokens prompt_template"),
    *_names("temperature_inc temperature_increment_on_fallback logprob_threshold log_prob_threshold logprob_thold"),
    *_names("suppress_blank suppress_nst suppress_regex suppress_numerals min_silence_duration_ms"),
    *_names("min_speech_duration_ms min_speakers audio_url audio_ctx grammar_penalty"),
}
# Objects in which other servers and clients wrap settings.
WRAPPERS = _names("options parameters extra_body nvext sampling_params generation_config model_kwargs custom_params")
# Fields that change no result, though each looks like a slip for one that does.
HARMLESS = _names("mode models speed prompt_id request_ids session_params guided_decoding_backend encoding_format")
# The values at which a setting does nothing. For any other setting these are 0 and false.
NEUTRAL: dict[str, list[Any]] = {
    **{name: [] for name in _names("seed thinking_token_budget enable_thinking think")},
    **{name: [1] for name in _names("temperature top_p typical_p tfs n best_of num_beams guidance_scale cfg_scale")},
    **{name: [1] for name in _names("repetition_penalty length_penalty encoder_repetition_penalty num_beam_groups")},
    **{name: [True] for name in _names("add_bos_token add_special_tokens skip_special_tokens penalize_nl")},
    **{name: [True] for name in _names("separate_reasoning stream_reasoning parallel_tool_calls")},
    **{name: [-1] for name in _names("n_predict num_predict top_n_sigma dry_penalty_last_n repeat_last_n")},
    **{name: [-1] for name in _names("thinking_budget_tokens reasoning_budget_tokens reasoning_budget")},
    **{name: [-1, 0] for name in _names("t_max_predict_ms adaptive_target")},
    "min_keep": [0, 1],
    "modalities": [["text"]],
    "embedding_types": [["float"]],
    "chunking_strategy": ["auto"],
    "function_call": ["none"],
    "tool_choice": ["none", "auto"],
    "reasoning_format": ["auto"],
}
