# Remakes sys/pmix-sys from the headers of PMIx 4.2, whose layouts 3.x, 5.x and 6.x share.

PMIX_FUNCTIONS := Init|Finalize|Abort|Put|Commit|Fence_nb|Get_nb|Get_version|Error_string
PMIX_FUNCTIONS := $(PMIX_FUNCTIONS)|Group_construct_nb|Group_destruct_nb|Query_info_nb
PMIX_FUNCTIONS := $(PMIX_FUNCTIONS)|Register_event_handler|Notify_event|Spawn_nb
PMIX_FUNCTIONS := $(PMIX_FUNCTIONS)|server_(init|finalize|(de)?register_nspace|register_client|setup_fork)

PMIX_CONSTANTS := SUCCESS OPERATION_SUCCEEDED ERR_(NOT_FOUND|NOT_SUPPORTED|UNREACH|LOST_CONN.*|PROC_.*) \
    BOOL STRING SIZE UINT(16|32|64) STATUS PROC PROC_RANK BYTE_OBJECT DATA_ARRAY INFO INFO_QUALIFIER \
    RANK RANK_WILDCARD GLOBAL GLOBAL_RANK RANGE_LOCAL GET_REFRESH_CACHE OPTIONAL IMMEDIATE COLLECT_DATA PROC_DATA \
    JOBID JOB_(INFO|SIZE|NUM_APPS) UNIV_SIZE MAX_PROCS NUM_NODES NODE_(MAP|RANK) PROC_MAP NODEID HOSTNAME \
    LOCAL_(PEERS|RANK|SIZE) APPNUM APPLDR APP_(INFO_ARRAY|RANK|SIZE) TMPDIR NSDIR TDIR_RMCLEAN \
    SERVER_(NSPACE|RANK|TMPDIR) SYSTEM_TMPDIR GROUP_(ASSIGN_CONTEXT_ID|CONTEXT_ID|ENDPT_DATA|INFO) \
    GROUP_(LOCAL_CID|MEMBERSHIP) PSET_NAME QUERY_(NUM_PSETS|PSET_.*|REFRESH_CACHE) \
    EVENT_(ACTION_COMPLETE|AFFECTED_PROC|CUSTOM_RANGE|DO_NOT_CACHE|NON_DEFAULT|PROC_TERMINATED|TEXT_MESSAGE) \
    RANGE_(CUSTOM|RM|SESSION) JCTRL_PREEMPT_ALERT EXTERNAL_ERR_BASE ERR_JOB_FAILED_TO_LAUNCH HOST

.PHONY: bindings
bindings:: bindgen
	tools/need libpmix-dev pkg-config
	$(BINDGEN) "$$(pkg-config --variable=includedir pmix)/pmix_server.h" \
	    --output sys/pmix-sys/src/bindings.rs --rust-edition 2024 --rust-target 1.85 \
	    --dynamic-loading Pmix --wrap-unsafe-ops --generate-cstr --with-derive-default \
	    --no-doc-comments --no-layout-tests --no-prepend-enum-name \
	    --allowlist-function 'PMIx_($(PMIX_FUNCTIONS))' \
	    --allowlist-var 'PMIX_($(subst $() ,|,$(strip $(PMIX_CONSTANTS))))' \
	    -- $$(pkg-config --cflags pmix) -include pmix.h
	rustfmt --edition 2024 sys/pmix-sys/src/bindings.rs
