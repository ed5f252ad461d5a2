"""NVIDIA's dcgm-exporter on a node with eight H100s: its default fields, and three for errors."""

from .exporter import ZERO, Exporter, SeriesShape, counter, follows, gauge
from .label_forms import HOLDER_LABELS, HOST_LABELS

GPUS_PER_NODE = 8
# What a pod can hold of each of a node's GPUs: the whole card, or with MIG one of three slices.
CARD = "card"
SLICES = ("slice1", "slice2", "slice3")
SLICE_OF_MEMORY = 1 / 4

USABLE_MEMORY_MIB = 80_995
_BUS_NUMBERS = ("18", "2A", "3A", "5D", "9A", "AB", "BA", "DB")
_NOT_OF_SLICES = ("GPU_UTIL", "MEM_COPY_UTIL", "ENC_UTIL", "DEC_UTIL")


def dcgm_exporter(mig: bool = False) -> Exporter:
    # It collects every 30 s and is scraped every 15 s.
    exporter = Exporter("dcgm-exporter", {"instance": "$dcgm_address"}, scrapes_per_update=2)
    for gpu in range(GPUS_PER_NODE):
        if mig:
            _add_slices(exporter, gpu)
        else:
            labels = _labels(gpu, CARD)
            exporter.add_all("DCGM_FI_DEV_*", device_fields(gpu) | _memory_fields("gpu_memory", 1), labels)
            exporter.add_all("DCGM_FI_PROF_*", _profiling_fields(f"load{gpu}"), labels)
            error = {"err_code": f"$xid_code{gpu}", "err_msg": f"$xid_text{gpu}"}
            exporter.add("DCGM_FI_DEV_XID_ERRORS", follows(f"xid{gpu}"), labels | error, f"sends_xid{gpu}")
    for name in ("ECC_DBE_VOL_TOTAL", "UNCORRECTABLE_REMAPPED_ROWS"):
        exporter.types[f"DCGM_FI_DEV_{name}"] = "counter"
    exporter.add_scrape_report(0.012)
    return exporter


def _add_slices(exporter: Exporter, gpu: int) -> None:
    slices = [
        _labels(gpu, part) | {"GPU_I_ID": str(number), "GPU_I_PROFILE": "2g.20gb"}
        for number, part in enumerate(SLICES, 1)
    ]
    for name, shape in device_fields(gpu).items():
        if name not in _NOT_OF_SLICES:
            exporter.add_copies(f"DCGM_FI_DEV_{name}", shape, slices)
    for part, labels in zip(SLICES, slices, strict=True):
        exporter.add_all("DCGM_FI_DEV_*", _memory_fields(f"{part}_load", SLICE_OF_MEMORY), labels)
        exporter.add_all("DCGM_FI_PROF_*", _profiling_fields(f"{part}_load"), labels)


def _labels(gpu: int, part: str) -> dict[str, str]:
    return {
        "UUID": f"$uuid{gpu}",
        "gpu": str(gpu),
        "device": f"nvidia{gpu}",
        "pci_bus_id": f"00000000:{_BUS_NUMBERS[gpu]}:00.0",
        "modelName": "NVIDIA H100 80GB HBM3",
        "DCGM_FI_DRIVER_VERSION": "550.144.03",
        **{name: f"$dcgm_{name}" for name in HOST_LABELS},
        **{name: f"${part}_{name}" for name in HOLDER_LABELS},
    }


def _memory_fields(in_use: str, part_of_card: float) -> dict[str, SeriesShape]:
    size_mib = USABLE_MEMORY_MIB * part_of_card
    return {"FB_FREE": gauge(size_mib, -size_mib, in_use), "FB_USED": gauge(0, size_mib, in_use)}


def device_fields(gpu: int) -> dict[str, SeriesShape]:
    load, heat = f"load{gpu}", f"heat{gpu}"
    return {
        "SM_CLOCK": gauge(345, 1635, f"clock{gpu}", noise=0.006, step=15, ceiling=1980),
        "MEM_CLOCK": gauge(2619),
        "MEMORY_TEMP": gauge(38, 34, heat, noise=0.015, spread=0.04),
        "GPU_TEMP": gauge(31, 36, heat, noise=0.02, spread=0.05),
        "POWER_USAGE": gauge(72, 590, load, noise=0.04, spread=0.02, step=0.001, ceiling=700),
        "TOTAL_ENERGY_CONSUMPTION": counter(72e3, 590e3, load, noise=0.03, spread=0.02),
        "PCIE_REPLAY_COUNTER": counter(0),
        "GPU_UTIL": gauge(0, 100, f"reported_load{gpu}", noise=0.04, ceiling=100),
        "MEM_COPY_UTIL": gauge(0, 48, load, noise=0.12),
        "ENC_UTIL": ZERO,
        "DEC_UTIL": ZERO,
        "FB_RESERVED": gauge(564),
        "NVLINK_BANDWIDTH_TOTAL": counter(0, 41e3, load),
        "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": counter(0, 1, f"nvlink_errors_per_second{gpu}"),
        "VGPU_LICENSE_STATUS": ZERO,
        "UNCORRECTABLE_REMAPPED_ROWS": follows(f"double_bit_errors{gpu}"),
        "CORRECTABLE_REMAPPED_ROWS": counter(0),
        "ROW_REMAP_FAILURE": follows(f"remap_failure{gpu}"),
        "ECC_SBE_VOL_TOTAL": counter(3e-7, spread=0.4),
        "ECC_DBE_VOL_TOTAL": follows(f"double_bit_errors{gpu}"),
    }


def _profiling_fields(load: str) -> dict[str, SeriesShape]:
    return {
        "GR_ENGINE_ACTIVE": gauge(0, 0.98, load, noise=0.03, step=1e-6, ceiling=1),
        "PIPE_TENSOR_ACTIVE": gauge(0, 0.52, load, noise=0.06, step=1e-6),
        "DRAM_ACTIVE": gauge(0, 0.37, load, noise=0.08, step=1e-6),
        "PCIE_TX_BYTES": gauge(4e5, 2.1e9, load, noise=0.2),
        "PCIE_RX_BYTES": gauge(9e5, 2.6e9, load, noise=0.2),
    }
