"""The flags of vLLM's server that we do not have, and which of their values we accept."""

from jax_engine.core.vllm_settings import IGNORED, IGNORED_SWITCH, REFUSED, REFUSED_SWITCH, each, only

VLLM_SERVER_SETTINGS = {
    **each(IGNORED, "api_server_count max_log_len"),
    **each(IGNORED_SWITCH, "disable_fastapi_docs disable_frontend_multiprocessing enable_log_deltas log_error_stack"),
    # These are always on here.
    **each(
        IGNORED_SWITCH,
        "enable_prompt_tokens_details enable_reasoning enable_request_id_headers enable_tokenizer_info_endpoint",
    ),
    **each(only(["*"]), "allowed_headers allowed_methods"),
    "chat_template_content_format": only("auto", "string", "openai"),
    "fingerprint_mode": only("none"),
    "response_role": only("assistant"),
    "ssl_cert_reqs": only(0),
    **each(
        REFUSED,
        """
        cohere_format data_parallel_supervisor_port dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
        dp_supervisor_probe_timeout_s fingerprint_value h11_max_header_count h11_max_incomplete_event_size
        middleware ssl_ca_certs ssl_ciphers tool_parser_plugin tool_server uds
        """,
    ),
    **each(
        REFUSED_SWITCH,
        """
        allow_credentials cohere_is_reasoning_model enable_flash_late_interaction enable_force_include_usage
        enable_log_outputs enable_offline_docs enable_per_request_metrics enable_server_load_tracking enable_ssl_refresh
        exclude_tools_when_tool_choice_none headless omni return_tokens_as_token_ids trust_request_chat_template
        """,
    ),
}
