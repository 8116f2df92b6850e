/* The names that our files share with each other. A static library shows them to its host's linker, so each gets a
 * prefix that no host has. `make legs` finds any that is missing here. */
#pragma once

#define allocate intattn__allocate
#define arena_allocate intattn__arena_allocate
#define arena_allocate_zeroed intattn__arena_allocate_zeroed
#define attend_tensors intattn__attend_tensors
#define carve_schedule intattn__carve_schedule
#define current_worker intattn__current_worker
#define fill_input intattn__fill_input
#define fill_store intattn__fill_store
#define for_each_run intattn__for_each_run
#define for_each_token intattn__for_each_token
#define forget_workers intattn__forget_workers
#define may_use_amx intattn__may_use_amx
#define monitor_enter intattn__monitor_enter
#define monitor_init intattn__monitor_init
#define monitor_leave intattn__monitor_leave
#define monitor_signal intattn__monitor_signal
#define monitor_wait intattn__monitor_wait
#define multiply_input intattn__multiply_input
#define now_nanoseconds intattn__now_nanoseconds
#define open_binary intattn__open_binary
#define parallel_for intattn__parallel_for
#define parallel_ranges intattn__parallel_ranges
#define prefer_huge_pages intattn__prefer_huge_pages
#define read_at intattn__read_at
#define release intattn__release
#define run_attention intattn__run_attention
#define run_worker intattn__run_worker
#define second_cache_bytes intattn__second_cache_bytes
#define start_worker intattn__start_worker
#define watch_forks intattn__watch_forks
#define yield_core intattn__yield_core
