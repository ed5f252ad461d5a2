# Written by `python -m promlake.rules.gpu_alerts`. A copy of your own can be edited freely.
groups:
- name: gpu-faults
  interval: 30s
  labels:
    node: '{{ $labels.node | toLower }}'
  rules:
  - alert: GpuFatalXid
    expr: |2
        (
            max by (cluster, node, hostname, Hostname, gpu, UUID, err_code) (
              label_replace(
                label_join(
                  max_over_time(DCGM_FI_DEV_XID_ERRORS{err_code=~"48|74|79|95|119|120|140"}[1m]) > 0, "node_names", ",", "node", "hostname", "Hostname"
                ), "node", "$1", "node_names", ",*([^,]*).*"
              )
            )
          or
            count_values by (cluster, node, hostname, Hostname, gpu, UUID) (
              "err_code",
              label_replace(
                label_join(
                            DCGM_FI_DEV_XID_ERRORS{err_code=""} == 48 or DCGM_FI_DEV_XID_ERRORS{err_code=""} == 74
                          or
                            DCGM_FI_DEV_XID_ERRORS{err_code=""} == 79
                        or
                          DCGM_FI_DEV_XID_ERRORS{err_code=""} == 95
                      or
                        DCGM_FI_DEV_XID_ERRORS{err_code=""} == 119
                    or
                      DCGM_FI_DEV_XID_ERRORS{err_code=""} == 120
                  or
                    DCGM_FI_DEV_XID_ERRORS{err_code=""} == 140, "node_names", ",", "node", "hostname", "Hostname"
                ), "node", "$1", "node_names", ",*([^,]*).*"
              )
            )
        )
      or on (cluster, gpu, UUID, err_code)
        (
            max by (cluster, node, hostname, Hostname, gpu, UUID, err_code) (
              ALERTS{alertname="GpuFatalXid",err_code=~"48|74|79|95|119|120|140"}
            )
          and on (cluster, gpu, UUID)
            (
                max by (cluster, node, gpu, UUID) (
                  label_replace(
                    label_join(
                      DCGM_FI_DEV_XID_ERRORS{err_code!="0"} > 0, "node_names", ",", "node", "hostname", "Hostname"
                    ), "node", "$1", "node_names", ",*([^,]*).*"
                  )
                )
              or
                (
                    max by (cluster, node, gpu, UUID) (
                      label_replace(
                        label_join(
                          max_over_time(DCGM_FI_DEV_XID_ERRORS{err_code!="0"}[1h]) > 0, "node_names", ",", "node", "hostname", "Hostname"
                        ), "node", "$1", "node_names", ",*([^,]*).*"
                      )
                    )
                  unless
                    max by (cluster, node, gpu, UUID) (
                      label_replace(
                        label_join(DCGM_FI_DEV_GPU_TEMP, "node_names", ",", "node", "hostname", "Hostname"), "node", "$1", "node_names", ",*([^,]*).*"
                      )
                    )
                )
            )
        )
    labels:
      severity: critical
      remediation: evict
    annotations:
      summary: GPU {{ $labels.gpu }} reported XID {{ $labels.err_code }}.
      description: Evict the node's pods, then reset the GPU or reboot the node.
  - alert: GpuMemoryXid
    expr: |2
          (
              max by (cluster, node, hostname, Hostname, gpu, UUID, err_code) (
                label_replace(
                  label_join(
                    max_over_time(DCGM_FI_DEV_XID_ERRORS{err_code=~"63|64"}[1m]) > 0, "node_names", ",", "node", "hostname", "Hostname"
                  ), "node", "$1", "node_names", ",*([^,]*).*"
                )
              )
            or
              count_values by (cluster, node, hostname, Hostname, gpu, UUID) (
                "err_code",
                label_replace(
                  label_join(
                    DCGM_FI_DEV_XID_ERRORS{err_code=""} == 63 or DCGM_FI_DEV_XID_ERRORS{err_code=""} == 64, "node_names", ",", "node", "hostname", "Hostname"
                  ), "node", "$1", "node_names", ",*([^,]*).*"
                )
              )
          )
        or on (cluster, gpu, UUID, err_code)
          (
              max by (cluster, node, hostname, Hostname, gpu, UUID, err_code) (
                ALERTS{alertname="GpuMemoryXid",err_code=~"63|64"}
              )
            and on (cluster, gpu, UUID)
              (
                  max by (cluster, node, gpu, UUID) (
                    label_replace(
                      label_join(
                        DCGM_FI_DEV_XID_ERRORS{err_code!="0"} > 0, "node_names", ",", "node", "hostname", "Hostname"
                      ), "node", "$1", "node_names", ",*([^,]*).*"
                    )
                  )
                or
                  (
                      max by (cluster, node, gpu, UUID) (
                        label_replace(
                          label_join(
                            max_over_time(DCGM_FI_DEV_XID_ERRORS{err_code!="0"}[1h]) > 0, "node_names", ",", "node", "hostname", "Hostname"
                          ), "node", "$1", "node_names", ",*([^,]*).*"
                        )
                      )
                    unless
                      max by (cluster, node, gpu, UUID) (
                        label_replace(
                          label_join(DCGM_FI_DEV_GPU_TEMP, "node_names", ",", "node", "hostname", "Hostname"), "node", "$1", "node_names", ",*([^,]*).*"
                        )
                      )
                  )
              )
          )
      or
        (
            (
                max by (cluster, node, hostname, Hostname, gpu, UUID, err_code) (
                  label_replace(
                    label_join(
                      max_over_time(DCGM_FI_DEV_XID_ERRORS{err_code=~"92|94"}[1h]) > 0, "node_names", ",", "node", "hostname", "Hostname"
                    ), "node", "$1", "node_names", ",*([^,]*).*"
                  )
                )
              unless on (cluster, node, gpu, UUID, err_code)
                max by (cluster, node, gpu, UUID, err_code) (
                  label_replace(
                    label_join(
                      max_over_time(DCGM_FI_DEV_XID_ERRORS{err_code=~"92|94"}[15m] offset 1h) > 0, "node_names", ",", "node", "hostname", "Hostname"
                    ), "node", "$1", "node_names", ",*([^,]*).*"
                  )
                )
            )
          and on (cluster, node, gpu, UUID)
            (
                max by (cluster, node, gpu, UUID) (
                  label_replace(
                    label_join(
                      DCGM_FI_DEV_XID_ERRORS{err_code!="0"} > 0, "node_names", ",", "node", "hostname", "Hostname"
                    ), "node", "$1", "node_names", ",*([^,]*).*"
                  )
                )
              or
                (
                    max by (cluster, node, gpu, UUID) (
                      label_replace(
                        label_join(
                          max_over_time(DCGM_FI_DEV_XID_ERRORS{err_code!="0"}[1h]) > 0, "node_names", ",", "node", "hostname", "Hostname"
                        ), "node", "$1", "node_names", ",*([^,]*).*"
                      )
                    )
                  unless
                    max by (cluster, node, gpu, UUID) (
                      label_replace(
                        label_join(DCGM_FI_DEV_GPU_TEMP, "node_names", ",", "node", "hostname", "Hostname"), "node", "$1", "node_names", ",*([^,]*).*"
                      )
                    )
                )
            )
        )
    labels:
      severity: warning
      remediation: cordon
    annotations:
      summary: GPU {{ $labels.gpu }} reported XID {{ $labels.err_code }}.
      description: Reset the GPU once its work has finished.
  - alert: GpuUncorrectableEccErrors
    expr: |
      max by (cluster, node, hostname, Hostname, gpu, UUID) (
        label_replace(
          label_join(DCGM_FI_DEV_ECC_DBE_VOL_TOTAL > 0, "node_names", ",", "node", "hostname", "Hostname"), "node", "$1", "node_names", ",*([^,]*).*"
        )
      )
    labels:
      severity: critical
      remediation: evict
    annotations:
      summary: GPU {{ $labels.gpu }} has had {{ $value }} double-bit memory errors since its last reset.
      description: Its results may be wrong. Evict the node's pods, then reset the GPU.
    keep_firing_for: 5m
  - alert: GpuRowsRemapped
    expr: |2
          max by (cluster, node, hostname, Hostname, gpu, UUID) (
            label_replace(
              label_join(
                DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS > 0, "node_names", ",", "node", "hostname", "Hostname"
              ), "node", "$1", "node_names", ",*([^,]*).*"
            )
          )
        - on (cluster, node, gpu, UUID) group_left ()
          (
              max by (cluster, node, gpu, UUID) (
                label_replace(
                  label_join(
                    DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS offset 1h, "node_names", ",", "node", "hostname", "Hostname"
                  ), "node", "$1", "node_names", ",*([^,]*).*"
                )
              )
            or
              max by (cluster, node, gpu, UUID) (
                label_replace(
                  label_join(
                    DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS offset 5m, "node_names", ",", "node", "hostname", "Hostname"
                  ), "node", "$1", "node_names", ",*([^,]*).*"
                )
              )
          )
      >
        0
    labels:
      severity: warning
      remediation: cordon
    annotations:
      summary: GPU {{ $labels.gpu }} remapped {{ $value }} rows after uncorrectable errors in the last hour.
      description: The remapping takes effect at the GPU's next reset.
    keep_firing_for: 5m
  - alert: GpuRowRemapFailed
    expr: |
      max by (cluster, node, hostname, Hostname, gpu, UUID) (
        label_replace(
          label_join(DCGM_FI_DEV_ROW_REMAP_FAILURE > 0, "node_names", ",", "node", "hostname", "Hostname"), "node", "$1", "node_names", ",*([^,]*).*"
        )
      )
    labels:
      severity: critical
      remediation: cordon
    annotations:
      summary: GPU {{ $labels.gpu }} could not remap a faulty row.
      description: Run the vendor's field diagnostics; the GPU probably needs replacing.
    keep_firing_for: 5m
