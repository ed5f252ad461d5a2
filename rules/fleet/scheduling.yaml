# Written by `python -m promlake.rules.gpu_alerts`. A copy of your own can be edited freely.
groups:
- name: gpu-scheduling
  interval: 1m
  rules:
  - alert: NodeStuckInPreflight
    expr: |
      max by (cluster, node) (kube_node_spec_taint{key=~".*preflight.*"})
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.node }} has been tainted for preflight tests for over 30 minutes.'
      description: Its tests have failed or hung, and nothing can be scheduled on it.
  - alert: GpusHeldIdle
    expr: |
      max by (cluster, namespace, pod) (
        label_join(
          label_join(
                max by (cluster, team, pod_name) (
                  max by (cluster, node_name, gpu, UUID, GPU_I_ID, team, pod_name) (
                    label_replace(
                      label_join(
                        (
                            label_join(
                              label_join(
                                max_over_time(
                                  (
                                      DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",exported_pod!=""} <= 100
                                    or
                                      DCGM_FI_PROF_GR_ENGINE_ACTIVE{GPU_I_ID!="",exported_pod!=""} * 100 <= 100
                                  )[2m:15s]
                                ), "team", "", "exported_namespace"
                              ), "pod_name", "", "exported_pod"
                            )
                          or
                            label_join(
                              label_join(
                                max_over_time(
                                  (
                                        DCGM_FI_DEV_GPU_UTIL{GPU_I_ID="",container!~"exporter|nvidia-dcgm-exporter",exported_pod="",pod!~"|.*dcgm-exporter.*"}
                                      <=
                                        100
                                    or
                                          DCGM_FI_PROF_GR_ENGINE_ACTIVE{GPU_I_ID!="",container!~"exporter|nvidia-dcgm-exporter",exported_pod="",pod!~"|.*dcgm-exporter.*"}
                                        *
                                          100
                                      <=
                                        100
                                  )[2m:15s]
                                ), "team", "", "namespace"
                              ), "pod_name", "", "pod"
                            )
                        ), "node_names", ",", "node", "hostname", "Hostname"
                      ), "node_name", "$1", "node_names", ",*([^,]*).*"
                    )
                  )
                )
              ==
                0
            unless on (cluster, team, pod_name)
              label_join(
                label_join(kube_pod_info{priority_class=~".*placeholder.*"}, "team", "", "namespace"), "pod_name", "", "pod"
              ), "namespace", "", "team"
          ), "pod", "", "pod_name"
        )
      )
    for: 30m
    labels:
      severity: info
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pod }} has used none of its GPUs for over 30 minutes.'
      description: Ask its owner whether the GPUs can be released.
  - alert: JobPartlyScheduled
    expr: |2
        count by (cluster, namespace, owner_name) (
            kube_pod_owner{owner_kind=~".*Job|StatefulSet",owner_name!~"|<none>"}
          and on (cluster, namespace, pod)
            kube_pod_status_scheduled{condition="false"} == 1
        )
      and on (cluster, namespace, owner_name)
        (
              kube_pod_owner{owner_kind=~".*Job|StatefulSet",owner_name!~"|<none>"}
            and on (cluster, namespace, pod)
              kube_pod_container_resource_requests{node!="",resource=~"nvidia_com_.+"}
          and on (cluster, namespace, pod)
            kube_pod_status_phase{phase=~"Pending|Running"} == 1
        )
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.owner_name }} holds GPUs while {{ $value }} of its pods wait.'
      description: If it needs all its pods to start, it wastes those GPUs and may deadlock with another job.
