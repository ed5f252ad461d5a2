"""The Prometheus node exporter on a GPU node, with few enough processors to fit 1,000 series a node."""

from promlake.common.units import GIB, KIB, MIB

from .exporter import ONE, ZERO, Exporter, counter, follows, gauge

PROCESSORS = 16
MEMORY_BYTES = 2015 * GIB

_PAGE = 4 * KIB
_COLLECTORS = (
    *("cpu", "diskstats", "filefd", "filesystem", "hwmon", "infiniband", "loadavg", "meminfo"),
    *("netclass", "netdev", "netstat", "pressure", "sockstat", "stat", "time", "uname", "vmstat"),
)


def node_exporter() -> Exporter:
    exporter = Exporter("node-exporter", {"instance": "$node_exporter_address"})
    for add in (_add_processors, _add_memory, _add_storage, _add_network, _add_system):
        add(exporter)
    exporter.add_scrape_report(0.08)
    return exporter


def _add_processors(exporter: Exporter) -> None:
    seconds = {
        "idle": counter(0.985, -0.55, "load", noise=0.01, spread=0, step=0.01),
        "iowait": counter(2e-4, 0.004, "load", noise=0.4, step=0.01),
        "irq": counter(0),
        "nice": counter(2e-5, step=0.01),
        "softirq": counter(4e-4, 0.008, "load", step=0.01),
        "steal": counter(0),
        "system": counter(0.005, 0.06, "load", step=0.01),
        "user": counter(0.009, 0.478, "load", noise=0.03, spread=0.03, step=0.01),
    }
    for cpu in map(str, range(PROCESSORS)):
        for mode, shape in seconds.items():
            exporter.add("node_cpu_seconds_total", shape, {"cpu": cpu, "mode": mode})
        exporter.add("node_cpu_guest_seconds_total", ZERO, {"cpu": cpu, "mode": ["nice", "user"]})
    for minutes, noise in [(1, 0.1), (5, 0.03), (15, 0.01)]:
        exporter.add(f"node_load{minutes}", gauge(0.3, 9, "load", noise=noise, step=0.01))
    waiting = counter(1e-4, 0.01, "load", noise=0.3, step=1e-6)
    exporter.add_all("node_pressure_*_waiting_seconds_total", dict.fromkeys(["cpu", "io"], waiting))
    exporter.add("node_pressure_memory_waiting_seconds_total", ZERO)


def _add_memory(exporter: Exporter) -> None:
    in_use_mib = {"Active": 300e3, "Inactive": 420e3, "AnonPages": 280e3, "Cached": 440e3, "Mapped": 21e3}
    in_use_mib |= {"Shmem": 16e3, "Slab": 9e3, "SReclaimable": 6e3, "SUnreclaim": 3e3, "PageTables": 900}
    in_use_mib |= {"Buffers": 700, "Committed_AS": 390e3, "KernelStack": 60}
    shapes = {
        name: gauge(size * MIB / 20, size * MIB, "load", noise=0.001, spread=0.03, step=_PAGE)
        for name, size in in_use_mib.items()
    }
    shapes |= {
        "MemTotal": gauge(MEMORY_BYTES),
        "MemFree": gauge(1950 * GIB, -720 * GIB, "load", noise=0.0005, step=_PAGE),
        "MemAvailable": gauge(1980 * GIB, -310 * GIB, "load", noise=0.0005, step=_PAGE),
        "Dirty": gauge(200 * KIB, 40 * MIB, "load", noise=0.3, step=_PAGE),
        "CommitLimit": gauge(MEMORY_BYTES / 2),
        "Hugepagesize": gauge(2 * MIB),
        "VmallocTotal": gauge(2**45 - KIB),
    }
    unused = ["SwapTotal", "SwapFree", "SwapCached", "Bounce", "NFS_Unstable", "HardwareCorrupted"]
    exporter.add_all("node_memory_*_bytes", shapes | dict.fromkeys([*unused, "Writeback", "Mlocked"], ZERO))
    faults = {"pgfault": counter(900, 6e4, "load"), "pgmajfault": counter(0.001, 0.2, "load")}
    exporter.add_all("node_vmstat_*", faults | dict.fromkeys(["oom_kill", "pswpin", "pswpout"], ZERO))


def _add_storage(exporter: Exporter) -> None:
    disk = {
        "reads_completed_total": counter(0, 420, "load"),
        "read_bytes_total": counter(0, 9e7, "load", step=512),
        "read_time_seconds_total": counter(0, 0.08, "load", step=0.001),
        "writes_completed_total": counter(4, 60, "load", noise=0.3),
        "written_bytes_total": counter(5e4, 7e6, "load", noise=0.3, step=512),
        "write_time_seconds_total": counter(2e-4, 0.01, "load", noise=0.3, step=0.001),
        "io_time_seconds_total": counter(4e-4, 0.06, "load", step=0.001),
        "io_now": gauge(0, 0.4, "load", noise=0.4),
        "discards_completed_total": ZERO,
        "discard_time_seconds_total": ZERO,
    }
    exporter.add_all("node_disk_*", disk, {"device": [f"nvme{n}n1" for n in range(4)]})
    for device, mountpoint, size_gib in [("nvme0n1p2", "/", 890), ("md0", "/scratch", 10_700)]:
        size = size_gib * GIB
        free = gauge(size * 0.8, -size * 0.3, "load", noise=1e-5, spread=0.05, step=_PAGE)
        filesystem = {"size_bytes": gauge(size), "avail_bytes": free, "free_bytes": free, "readonly": ZERO}
        filesystem |= {"files": gauge(size_gib * 65536), "device_error": ZERO}
        labels = {"device": f"/dev/{device}", "fstype": "ext4", "mountpoint": mountpoint}
        exporter.add_all("node_filesystem_*", filesystem, labels)


def _add_network(exporter: Exporter) -> None:
    for device, busy in [("eth0", 4e7), ("eth1", 0), ("lo", 2e5)]:
        traffic = {
            "bytes": counter(busy / 500, busy, "load"),
            "packets": counter(busy / 2e5, busy / 4e3, "load"),
        }
        traffic |= dict.fromkeys(["errs", "drop", "fifo", "compressed"], ZERO)
        for direction in ("receive", "transmit"):
            exporter.add_all(f"node_network_{direction}_*_total", traffic, {"device": device})
        exporter.add_all("node_network_*", {"up": ONE, "mtu_bytes": gauge(9000)}, {"device": device})
    port = {"state_id": gauge(4), "rate_bytes_per_second": gauge(5e10)}
    for direction in ("received", "transmitted"):
        port[f"port_data_{direction}_bytes_total"] = counter(0, 1.1e10, "load", noise=0.08, step=4)
        port[f"port_packets_{direction}_total"] = counter(0, 2.8e6, "load", noise=0.08)
    errors = ["link_downed", "link_error_recovery", "port_discards_transmitted"]
    port |= {f"{name}_total": ZERO for name in errors}
    for number in range(8):
        port["port_errors_received_total"] = counter(0, number == 0, "infiniband_errors_per_second")
        exporter.add_all("node_infiniband_*", port, {"device": f"mlx5_{number}", "port": "1"})
    protocols = {
        "Tcp_InSegs": counter(150, 9e3, "load"),
        "Tcp_OutSegs": counter(160, 9e3, "load"),
        "Tcp_RetransSegs": counter(0.002, 0.3, "load"),
        "Tcp_ActiveOpens": counter(1.2),
        "Tcp_CurrEstab": gauge(30, 190, "load", noise=0.01),
        "Udp_InDatagrams": counter(0.8),
        "Udp_OutDatagrams": counter(0.8),
    }
    exporter.add_all("node_netstat_*", protocols | dict.fromkeys(["Tcp_InErrs", "Udp_InErrors"], ZERO))
    exporter.add("node_sockstat_sockets_used", gauge(420, 260, "load", noise=0.004))


def _add_system(exporter: Exporter) -> None:
    uname = {"nodename": "$nodename", "machine": "x86_64", "release": "6.8.0-52-generic", "sysname": "Linux"}
    exporter.add("node_uname_info", ONE, uname)
    system = {
        "boot_time_seconds": follows("created_seconds"),
        "context_switches_total": counter(6e3, 2e5, "load"),
        "intr_total": counter(4e3, 1.4e5, "load"),
        "forks_total": counter(3),
        "procs_running": gauge(1, 9, "load", noise=0.2),
        "procs_blocked": ZERO,
        "filefd_allocated": gauge(4e3, 9e3, "load", noise=0.003, step=32),
        "filefd_maximum": gauge(2**63),
    }
    exporter.add_all("node_*", system)
    sensors = {"chip": "platform_coretemp_0", "sensor": [f"temp{n + 1}" for n in range(10)]}
    exporter.add("node_hwmon_temp_celsius", gauge(36, 24, "load", noise=0.02, spread=0.04), sensors)
    exporter.add("node_hwmon_temp_crit_celsius", gauge(98), sensors)
    scrape = {"duration_seconds": gauge(0.002, noise=0.25, spread=0.4, step=1e-9), "success": ONE}
    exporter.add_all("node_scrape_collector_*", scrape, {"collector": _COLLECTORS})
