# Remakes the bindings to UCX and libibverbs from Debian's headers, the oldest that are supported.

UCX_FUNCTIONS := ucp_get_version ucs_status_string ucs_log_push_handler ucs_log_pop_handler \
    ucp_config_read ucp_config_modify ucp_config_print ucp_config_release \
    ucp_init_version ucp_context_query ucp_context_print_info ucp_cleanup \
    ucp_dt_create_generic ucp_dt_destroy \
    ucp_worker_create ucp_worker_get_address ucp_worker_release_address ucp_worker_get_efd \
    ucp_worker_set_am_recv_handler ucp_worker_progress ucp_worker_arm ucp_worker_destroy \
    ucp_ep_create ucp_ep_print_info ucp_ep_flush_nbx ucp_ep_close_nbx ucp_am_send_nbx \
    ucp_tag_send_nbx ucp_tag_send_sync_nbx ucp_tag_recv_nbx ucp_tag_probe_nb ucp_tag_msg_recv_nbx \
    ucp_request_cancel ucp_request_check_status ucp_request_free
UCX_TYPES := ucp_feature ucp_params_field ucp_context_attr_field ucp_worker_params_field \
    ucp_ep_params_field ucp_ep_close_flags_t ucp_op_attr_t ucp_am_handler_param_field \
    ucp_send_am_flags ucp_am_cb_flags
VERBS_FUNCTIONS := ibv_get_device_list ibv_free_device_list ibv_get_device_name \
    ibv_open_device ibv_close_device ibv_query_device ibv_query_port

BINDGEN_LOADED = $(BINDGEN) --no-doc-comments --no-layout-tests --no-prepend-enum-name \
    --with-derive-default --no-derive-debug --dynamic-link-require-all --wrap-unsafe-ops \
    --rust-target 1.85 --rust-edition 2024 --rustfmt-configuration-file $(CURDIR)/rustfmt.toml

.PHONY: bindings
bindings:: bindgen
	tools/need libucx-dev libibverbs-dev
	$(BINDGEN_LOADED) --dynamic-loading Ucp --opaque-type '_IO_FILE|sockaddr.*' \
	    $(UCX_FUNCTIONS:%=--allowlist-function %) $(UCX_TYPES:%=--allowlist-type %) \
	    --allowlist-var 'UCP_API_M(AJ|IN)OR' \
	    -o sys/ucx-sys/src/bindings.rs /usr/include/ucp/api/ucp.h -- -include ucs/debug/log_def.h
	$(BINDGEN_LOADED) --dynamic-loading Verbs --opaque-type 'ibv_context|_ibv_device_ops' \
	    $(VERBS_FUNCTIONS:%=--allowlist-function %) --allowlist-type ibv_port_attr \
	    --allowlist-var 'IBV_LINK_LAYER_.*' \
	    -o sys/rdma-core-sys/src/bindings.rs /usr/include/infiniband/verbs.h
