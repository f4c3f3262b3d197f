import pytest

from support.tenants import CONTEXT_MIB, OOM, Node, run

FAMILIES = [
    *("plain", "pitched", "managed", "pooled", "own_pool", "managed_pool", "virtual"),
    *("array", "padded_array", "mipmapped", "captured", "graph_node", "module", "heap"),
    *("default_managed_pool", "graph_uploaded_early"),
]
ROOM = 4096 - CONTEXT_MIB


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_charged_stopped_at_the_limit_and_refunded(node, family):
    share = node.grant(4096)
    tenant, observer = node.tenant(share), node.start(node.container(share))
    really_free = node.outsider()
    before = really_free("memory()")

    assert tenant(f"{family}({ROOM + 96})") == OOM
    assert (really_free("memory()"), observer("nvml_memory()")) == (before, [ROOM, 4096])
    assert tenant(f"(free := {family}({ROOM}))") == "OK"
    assert observer("nvml_memory()") == [0, 4096]
    # A graph that has run needs its memory no more, so that is taken back rather than refuse.
    assert tenant("plain(0.001)") == ("OK" if family.startswith(("captured", "graph")) else OOM)
    tenant("free()")
    assert observer("nvml_memory()")[0] == pytest.approx(ROOM, abs=0.01)


def test_cuda_nvml_and_nvidia_smi_report_the_share(node):
    share = node.grant(4096)
    tenant = node.tenant(share)
    node.outsider()("plain(8000)")

    tenant("plain(1000)")

    assert tenant("ok(cu.cuDeviceTotalMem(0))") == 4096 << 20
    assert tenant("memory()") == tenant("nvml_memory()") == [ROOM - 1000, 4096]
    query = [
        node.driver_root / "usr/bin/nvidia-smi",
        "-i0",
        "--query-gpu=memory.total,memory.used",
        "--format=csv,noheader",
    ]
    assert run(query, node.container(share)) == "4096 MiB, 1256 MiB\n"


# Guards against Project-HAMi/HAMi-core#82.
def test_the_total_and_the_free_memory_are_never_more_than_the_card_has(node):
    tenant = node.tenant(node.grant(20000), node.grant(20000))
    node.outsider()("plain(22000)")

    assert tenant("memory()") == [22588 - 22000 - 2 * CONTEXT_MIB, 22588]


def test_allocations_cost_what_the_driver_rounds_them_to(node):
    tenant = node.tenant(node.grant(CONTEXT_MIB + 8))

    assert [tenant("plain(2.001)") for _ in range(3)] == ["OK", "OK", OOM]


def test_sizes_that_overflow_are_refused(node):
    tenant = node.tenant(node.grant(4096))

    assert tenant("ok(cu.cuMemAlloc(2**64 - 1))") == tenant("ok(cu.cuMemAllocPitch(2**32, 2**32, 4))") == OOM
    assert tenant("memory()") == [ROOM, 4096]


def test_what_the_driver_refuses_is_not_charged(node):
    tenant, outsider = node.tenant(node.grant(4096)), node.outsider()
    outsider("(free := plain(21000))")

    assert tenant("plain(2000)") == OOM

    outsider("free()")
    assert tenant("memory()") == [ROOM, 4096]


def test_a_context_that_does_not_fit_is_refused(node):
    share = node.grant(CONTEXT_MIB + 100)
    first, second = node.tenant(share), node.start(node.container(share))

    assert second("use()") == first("ok(cu.cuCtxCreate(None, 0, 0))") == OOM
    assert first("memory()") == [100, CONTEXT_MIB + 100]


def test_a_context_takes_only_its_own_allocations_with_it(node):
    tenant = node.tenant(node.grant(4096))
    tenant("plain(100), managed(200), virtual(400)")
    tenant("(context := ok(cu.cuCtxCreate(None, 0, 0))), plain(800), managed(50), array(50)")

    tenant("ok(cu.cuCtxDestroy(context))")
    assert tenant("memory()")[0] == ROOM - 700
    tenant("ok(cu.cuDevicePrimaryCtxReset(0))")
    assert tenant("memory()")[0] == ROOM - 400
    tenant("plain(1000), ok(cu.cuDevicePrimaryCtxRelease(0))")
    assert tenant("nvml_memory()")[0] == 4096 - 400


def test_lazy_loading_is_measured_and_an_overdrawn_share_shows_nothing_free(node):
    tenant = node.tenant(node.grant(1024))

    tenant(f"ok(cu.cuModuleGetFunction(load(0), b'{2000 << 20}')), time.sleep(0.15)")

    assert tenant("plain(2)") == OOM
    assert tenant("memory()") == tenant("nvml_memory()") == [0, 1024]


def test_a_context_has_an_assumed_size_where_nvml_gives_host_pids(tmp_path):
    node = Node(tmp_path, driver_version="535.54.03")
    tenant = node.tenant(node.grant(4096))

    assert (tenant("plain(1000)"), tenant("memory()")) == ("OK", [4096 - 512 - 1000, 4096])
    node.close()


def test_physical_memory_is_charged_until_its_last_handle_and_mapping_are_gone(node):
    tenant = node.tenant(node.grant(4096))
    tenant("(start := int(ok(cu.cuMemAddressReserve(3000 * MIB, 0, 0, 0))))")
    tenant("(handles := [physical(1000), physical(1000, HOST), physical(1000)])")
    tenant("[ok(cu.cuMemMap(start + n * 1000 * MIB, 1000 * MIB, 0, h, 0)) for n, h in enumerate(handles)]")
    tenant("[ok(cu.cuMemRelease(h)) for h in handles], (again := ok(cu.cuMemRetainAllocationHandle(start)))")
    assert tenant("memory()")[0] == ROOM - 2000

    tenant("ok(cu.cuMemUnmap(start, 3000 * MIB))")
    assert tenant("memory()")[0] == ROOM - 1000
    tenant("ok(cu.cuMemRelease(again))")
    assert tenant("memory()")[0] == ROOM


# Guards against Project-HAMi/HAMi-core#187.
def test_memory_on_the_host_is_not_charged_whatever_its_device_field_holds(node):
    tenant = node.tenant(node.grant(4096))

    assert tenant("physical(8000, HOST, device=123456), pooled(8000, new_pool(HOST))") == ["OK", "OK"]
    assert tenant("memory()") == [ROOM, 4096]


def test_memory_in_a_locality_domain_is_its_devices(node):
    tenant = node.tenant(node.grant(4096))

    assert tenant("physical(4000, cu.CUmemLocationType(6), device=0x0100)") == OOM


# Guards against Project-HAMi/HAMi-core#93.
def test_either_way_of_freeing_works_and_an_unknown_pointer_gets_the_drivers_answer(node):
    share = node.grant(4096)
    tenant, observer = node.tenant(share), node.start(node.container(share))

    tenant("ok(cu.cuMemFreeAsync(ok(cu.cuMemAlloc(1024 * MIB)), 0))")
    tenant("ok(cu.cuMemFree(ok(cu.cuMemAllocAsync(1024 * MIB, 0)))), ok(cu.cuCtxSynchronize())")

    assert tenant("ok(cu.cuMemFree(4096))") == "INVALID_VALUE"
    assert observer("nvml_memory()") == [ROOM, 4096]


# Guards against Project-HAMi/HAMi-core#96.
def test_cycles_of_async_allocation_never_run_out(node):
    tenant = node.tenant(node.grant(4096))

    assert tenant("len([pooled(32 * (1 + n * 37 % 120))() for n in range(500)])") == 500
    assert tenant("memory()") == [ROOM, 4096]


def test_a_pools_cache_is_charged_but_is_reused_and_emptied_before_a_refusal(node):
    tenant = node.tenant(node.grant(4096))
    tenant("(pool := new_pool(keeps_all=True)), pooled(3200, pool)()")
    assert tenant("memory()")[0] == ROOM - 3200

    assert tenant(f"pooled({ROOM}, pool)()") != OOM
    assert tenant(f"plain({ROOM})") == "OK"


def test_a_pool_whose_next_chunk_does_not_fit_is_refused(node):
    tenant = node.tenant(node.grant(CONTEXT_MIB + 20))

    assert (tenant("pooled(1)"), tenant("memory()")[0]) == (OOM, 20)


def test_memory_that_outlives_its_pool_is_charged_until_it_is_freed(node):
    share = node.grant(4096)
    tenant, observer = node.tenant(share), node.start(node.container(share))

    tenant("(pool := new_pool()), (free := pooled(1024, pool)), ok(cu.cuMemPoolDestroy(pool))")
    assert observer("nvml_memory()")[0] == ROOM - 1024
    tenant("free()")
    assert observer("nvml_memory()")[0] == ROOM


@pytest.mark.parametrize("family", ["plain", "virtual"])
def test_a_free_that_waits_for_the_gpu_neither_blocks_nor_blinds_other_threads(node, family):
    tenant = node.tenant(node.grant(1024))
    tenant(f"(free := {family}(100)), kernel(3_600_000)(), in_background(lambda: (use(), free()))")

    assert [tenant(call) for call in ("heap(4000)", "module(4000)", "plain(2)")] == [OOM, OOM, "OK"]


def test_a_failed_unmap_changes_nothing(node):
    tenant = node.tenant(node.grant(4096))
    tenant("(start := ok(cu.cuMemAddressReserve(2 * MIB, 0, 0, 0))), (handle := physical(2))")
    tenant("ok(cu.cuMemMap(start, 2 * MIB, 0, handle, 0))")

    assert tenant("ok(cu.cuMemUnmap(start, 1)), None") == "INVALID_VALUE"
    assert tenant("ok(cu.cuMemRelease(handle)) or memory()")[0] == ROOM - 2
    assert tenant("ok(cu.cuMemUnmap(start, 1)), None") == "INVALID_VALUE"
    assert tenant("ok(cu.cuMemUnmap(start, 2 * MIB)) or memory()")[0] == ROOM


def test_a_library_is_measured_by_the_next_allocation(node):
    tenant = node.tenant(node.grant(1024))

    assert (
        tenant(f"ok(cu.cuLibraryLoadData(b'{700 << 20}' + bytes(1), [], [], 0, [], [], 0)), plain(100)")
        == OOM
    )


def test_a_green_context_is_charged_as_its_primary_one(node):
    tenant = node.start(node.container(node.grant(1024)))

    tenant("cu.cuInit(0), (green := ok(cu.cuGreenCtxCreate(0, 0, 1)))")
    assert tenant("nvml_memory()")[0] == 1024 - CONTEXT_MIB
    assert tenant("ok(cu.cuGreenCtxDestroy(green)) or nvml_memory()")[0] == 1024


def test_a_graph_may_use_what_a_pool_only_caches(node):
    tenant = node.tenant(node.grant(4096))
    tenant("pooled(3200, new_pool(keeps_all=True))()")

    assert (tenant("captured(3200)"), tenant("memory()")[0]) == ("OK", ROOM - 3200)


def test_the_limiter_does_not_spoil_a_capture(node):
    tenant = node.tenant(node.grant(4096, compute=50))
    tenant("pooled(64), (elsewhere := kernel(1, ok(cu.cuStreamCreate(0)))), elsewhere()")

    meanwhile = "elsewhere(), memory(), cu.cuMemAlloc(4000 * MIB), cu.cuMemAllocAsync(4000 * MIB, 0)"
    assert tenant(f"capture(lambda s: ({meanwhile}, ok(cu.cuMemAllocAsync(MIB, s)), kernel(1, s)()))") == "OK"
