# One rule for each of gpulse's that judges a node's readings. Where gpulse remembers more, such as which links were
# ever up, the cheaper expression is used. xid and sxid judge events, and orphaned-engine, incompatible and the
# restart rules judge processes, versions and logs: gpulse runs them, and they have no rule here.
groups:
  - name: nodes
    rules:
      - {alert: node-silent, for: 30s, expr: up == 0}
      - {alert: gpu-lost, for: 30s, expr: node_gpus_status_ok == 0 or node_driver_status_ok == 0}
      - {alert: agent-blind, for: 30s, expr: max by (instance) (node_gpus_status_ok) == 0}
      - alert: ecc-errors
        expr: >-
          node_gpus_ecc_uncorrected_volatile > node_gpus_ecc_uncorrected_volatile offset 30s
          or node_gpus_ecc_uncorrected_lifetime > node_gpus_ecc_uncorrected_lifetime offset 30s
      - {alert: row-remap, for: 30s, expr: node_gpus_remap_failed == 1 or node_gpus_remap_pending == 1}
      - {alert: fabric-manager, for: 2m, expr: node_gpus_fabric_state_ok == 0}
      - {alert: nvlink-down, for: 30s, expr: node_gpus_nvlinks_active == 0}
      - {alert: pcie-link, for: 2m, expr: node_gpus_pcie_width < node_gpus_pcie_width_max}
      - {alert: gpu-throttled, for: 5m, expr: node_gpus_throttled == 1}
      - {alert: infiniband-down, for: 30s, expr: node_host_infiniband_state_ok == 0}
      - {alert: vgpu-unlicensed, for: 5m, expr: node_gpus_vgpu_licensed == 0}
      - alert: disk-space
        for: 2m
        expr: >-
          node_host_disks_free_bytes < 50 * 2^30 < 0.05 * node_host_disks_total_bytes
          or predict_linear(node_host_disks_free_bytes[6m], 1800) < 0
      - alert: host-memory
        for: 2m
        expr: >-
          node_host_memory_available_bytes < 16 * 2^30 < 0.05 * node_host_memory_total_bytes
          or predict_linear(node_host_memory_available_bytes[6m], 600) < 0
      - {alert: oom-kill, expr: node_host_oom_kills > node_host_oom_kills offset 30s}
