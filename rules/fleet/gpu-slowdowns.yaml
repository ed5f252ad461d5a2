# Written by `python -m promlake.rules.gpu_alerts`. A copy of your own can be edited freely.
groups:
- name: gpu-slowdowns
  interval: 1m
  labels:
    node: '{{ $labels.node | toLower }}'
  rules:
  - alert: GpuStraggler
    expr: |
      min by (cluster, node, gpu, UUID, namespace, owner_name) (
        label_join(
          label_join(
            label_join(
                  (
                      (
                          max by (cluster, node_name, gpu, UUID, GPU_I_ID, team, pod_name) (
                            label_replace(
                              label_join(
                                (
                                    label_join(
                                      label_join(
                                        quantile_over_time(0.5, DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",exported_pod!=""}[5m]) <= 100, "team", "", "exported_namespace"
                                      ), "pod_name", "", "exported_pod"
                                    )
                                  or
                                    label_join(
                                      label_join(
                                          quantile_over_time(
                                            0.5,
                                            DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",container!~"exporter|nvidia-dcgm-exporter",exported_pod="",pod!~"|.*dcgm-exporter.*"}[5m]
                                          )
                                        <=
                                          100, "team", "", "namespace"
                                      ), "pod_name", "", "pod"
                                    )
                                ), "node_names", ",", "node", "hostname", "Hostname"
                              ), "node_name", "$1", "node_names", ",*([^,]*).*"
                            )
                          )
                        unless on (cluster, team, pod_name)
                          label_join(
                            label_join(kube_pod_owner{owner_kind=~"ReplicaSet|DaemonSet"}, "team", "", "namespace"), "pod_name", "", "pod"
                          )
                      )
                    * on (cluster, team, pod_name) group_left (job_name)
                      (
                          topk by (cluster, team, pod_name) (
                            1,
                            label_join(
                              label_join(
                                label_join(kube_pod_owner{owner_name!~"|<none>"}, "team", "", "namespace"), "pod_name", "", "pod"
                              ), "job_name", "", "owner_name"
                            )
                          )
                        or on (cluster, team, pod_name)
                          label_join(
                            group by (cluster, team, pod_name) (
                              group by (cluster, node_name, gpu, UUID, GPU_I_ID, team, pod_name) (
                                label_replace(
                                  label_join(
                                    (
                                        label_join(
                                          label_join(
                                            (
                                                DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",exported_pod!=""}
                                              or
                                                DCGM_FI_PROF_GR_ENGINE_ACTIVE{GPU_I_ID!="",exported_pod!=""}
                                            ), "team", "", "exported_namespace"
                                          ), "pod_name", "", "exported_pod"
                                        )
                                      or
                                        label_join(
                                          label_join(
                                            (
                                                DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",container!~"exporter|nvidia-dcgm-exporter",exported_pod="",pod!~"|.*dcgm-exporter.*"}
                                              or
                                                DCGM_FI_PROF_GR_ENGINE_ACTIVE{GPU_I_ID!="",container!~"exporter|nvidia-dcgm-exporter",exported_pod="",pod!~"|.*dcgm-exporter.*"}
                                            ), "team", "", "namespace"
                                          ), "pod_name", "", "pod"
                                        )
                                    ), "node_names", ",", "node", "hostname", "Hostname"
                                  ), "node_name", "$1", "node_names", ",*([^,]*).*"
                                )
                              )
                            ), "job_name", "", "pod_name"
                          )
                      )
                  )
                / on (cluster, team, job_name) group_left ()
                  (
                      quantile by (cluster, team, job_name) (
                        0.5,
                          (
                              max by (cluster, node_name, gpu, UUID, GPU_I_ID, team, pod_name) (
                                label_replace(
                                  label_join(
                                    (
                                        label_join(
                                          label_join(
                                            quantile_over_time(0.5, DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",exported_pod!=""}[5m]) <= 100, "team", "", "exported_namespace"
                                          ), "pod_name", "", "exported_pod"
                                        )
                                      or
                                        label_join(
                                          label_join(
                                              quantile_over_time(
                                                0.5,
                                                DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",container!~"exporter|nvidia-dcgm-exporter",exported_pod="",pod!~"|.*dcgm-exporter.*"}[5m]
                                              )
                                            <=
                                              100, "team", "", "namespace"
                                          ), "pod_name", "", "pod"
                                        )
                                    ), "node_names", ",", "node", "hostname", "Hostname"
                                  ), "node_name", "$1", "node_names", ",*([^,]*).*"
                                )
                              )
                            unless on (cluster, team, pod_name)
                              label_join(
                                label_join(kube_pod_owner{owner_kind=~"ReplicaSet|DaemonSet"}, "team", "", "namespace"), "pod_name", "", "pod"
                              )
                          )
                        * on (cluster, team, pod_name) group_left (job_name)
                          (
                              topk by (cluster, team, pod_name) (
                                1,
                                label_join(
                                  label_join(
                                    label_join(kube_pod_owner{owner_name!~"|<none>"}, "team", "", "namespace"), "pod_name", "", "pod"
                                  ), "job_name", "", "owner_name"
                                )
                              )
                            or on (cluster, team, pod_name)
                              label_join(
                                group by (cluster, team, pod_name) (
                                  group by (cluster, node_name, gpu, UUID, GPU_I_ID, team, pod_name) (
                                    label_replace(
                                      label_join(
                                        (
                                            label_join(
                                              label_join(
                                                (
                                                    DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",exported_pod!=""}
                                                  or
                                                    DCGM_FI_PROF_GR_ENGINE_ACTIVE{GPU_I_ID!="",exported_pod!=""}
                                                ), "team", "", "exported_namespace"
                                              ), "pod_name", "", "exported_pod"
                                            )
                                          or
                                            label_join(
                                              label_join(
                                                (
                                                    DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",container!~"exporter|nvidia-dcgm-exporter",exported_pod="",pod!~"|.*dcgm-exporter.*"}
                                                  or
                                                    DCGM_FI_PROF_GR_ENGINE_ACTIVE{GPU_I_ID!="",container!~"exporter|nvidia-dcgm-exporter",exported_pod="",pod!~"|.*dcgm-exporter.*"}
                                                ), "team", "", "namespace"
                                              ), "pod_name", "", "pod"
                                            )
                                        ), "node_names", ",", "node", "hostname", "Hostname"
                                      ), "node_name", "$1", "node_names", ",*([^,]*).*"
                                    )
                                  )
                                ), "job_name", "", "pod_name"
                              )
                          )
                      )
                    >
                      50
                  )
              <
                0.7, "node", "", "node_name"
            ), "namespace", "", "team"
          ), "owner_name", "", "job_name"
        )
      )
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: GPU {{ $labels.gpu }} does {{ $value | humanizePercentage }} of the work of the others in {{ $labels.namespace }}/{{ $labels.owner_name }}.
      description: The whole job may be waiting for it. Check its clock, temperature and links.
  - alert: GpuThermalThrottling
    expr: |2
        (
            max by (cluster, node, gpu, UUID) (
              label_replace(
                label_join(DCGM_FI_DEV_GPU_TEMP >= 80, "node_names", ",", "node", "hostname", "Hostname"), "node", "$1", "node_names", ",*([^,]*).*"
              )
            )
          and on (cluster, node, gpu, UUID)
            label_replace(
              label_join(
                  DCGM_FI_DEV_SM_CLOCK
                < on (cluster, modelName) group_left ()
                  (0.7 * max by (cluster, modelName) (DCGM_FI_DEV_SM_CLOCK)), "node_names", ",", "node", "hostname", "Hostname"
              ), "node", "$1", "node_names", ",*([^,]*).*"
            )
        )
      or
        max by (cluster, node, gpu, UUID) (
          label_replace(
            label_join(
              rate(DCGM_FI_DEV_THERMAL_VIOLATION[5m]) > 0, "node_names", ",", "node", "hostname", "Hostname"
            ), "node", "$1", "node_names", ",*([^,]*).*"
          )
        )
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: GPU {{ $labels.gpu }} has been slowed by heat for 10 minutes.
      description: Check the node's fans and the temperature of its air or coolant.
  - alert: GpuNvlinkErrors
    expr: |2
            max by (cluster, node, gpu, UUID) (
              label_replace(
                label_join(
                  rate(DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL[5m]) > 0, "node_names", ",", "node", "hostname", "Hostname"
                ), "node", "$1", "node_names", ",*([^,]*).*"
              )
            )
          or
            max by (cluster, node, gpu, UUID) (
              label_replace(
                label_join(
                  rate(DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL[5m]) > 0, "node_names", ",", "node", "hostname", "Hostname"
                ), "node", "$1", "node_names", ",*([^,]*).*"
              )
            )
        or
          max by (cluster, node, gpu, UUID) (
            label_replace(
              label_join(
                rate(DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL[5m]) > 0, "node_names", ",", "node", "hostname", "Hostname"
              ), "node", "$1", "node_names", ",*([^,]*).*"
            )
          )
      or
        max by (cluster, node, gpu, UUID) (
          label_replace(
            label_join(
              rate(DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL[5m]) > 0, "node_names", ",", "node", "hostname", "Hostname"
            ), "node", "$1", "node_names", ",*([^,]*).*"
          )
        )
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: GPU {{ $labels.gpu }} has had NVLink errors for 10 minutes.
      description: Reset it once its work has finished, and reseat it if they return.
  - alert: InfinibandErrors
    expr: |2
        max by (cluster, instance, device, port) (
                rate(node_infiniband_port_errors_received_total[5m]) > 0
              or
                rate(node_infiniband_symbol_error_total[5m]) > 0
            or
              rate(node_infiniband_link_error_recovery_total[5m]) > 0
          or
            rate(node_infiniband_link_downed_total[5m]) > 0
        )
      * on (cluster, instance) group_left (node)
        label_join(topk by (cluster, instance) (1, node_uname_info), "node", "", "nodename")
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Port {{ $labels.port }} of {{ $labels.device }} has had errors for 10 minutes.
      description: Check its cable and transceivers.
