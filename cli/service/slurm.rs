//! What Slurm has given a task.

use anyhow::Context;

#[derive(Debug, PartialEq)]
pub struct Task {
    pub name: String,
    /// Among those that it sees.
    pub gpu: usize,
    /// As Slurm names it.
    pub gpu_id: Option<String>,
    pub threads: Option<usize>,
}

impl Task {
    /// From the variables that `srun` sets.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Self> {
        let text = |name| {
            variable(name)
                .with_context(|| format!("--slurm is for srun's tasks, but {name} is not set"))
        };
        let (node, job) = (text("SLURMD_NODENAME")?, text("SLURM_JOB_ID")?);
        let on_node: usize = text("SLURM_LOCALID")?.parse().context("SLURM_LOCALID")?;
        // Under --gpus-per-task a task sees only its own, and otherwise all that the job has on the node.
        let visible = variable("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let gpus = Vec::from_iter(visible.split_terminator(','));
        let gpu = on_node % gpus.len().max(1);
        let threads = variable("SLURM_CPUS_PER_TASK").map(|count| count.parse()).transpose();
        Ok(Self {
            name: format!("{node}-job{job}-{on_node}"),
            gpu,
            gpu_id: gpus.get(gpu).map(|&id| id.into()),
            threads: threads.context("SLURM_CPUS_PER_TASK")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_takes_its_own_gpu_however_they_are_bound() {
        for (visible, gpu) in [("4,5,6,7", 2), ("6", 0)] {
            let variables = [
                ("SLURMD_NODENAME", "n1"),
                ("SLURM_JOB_ID", "17"),
                ("SLURM_LOCALID", "2"),
                ("SLURM_CPUS_PER_TASK", "8"),
                ("CUDA_VISIBLE_DEVICES", visible),
            ];
            let task =
                Task::read(|name| Some(variables.iter().find(|own| own.0 == name)?.1.into()));
            assert_eq!(
                task.unwrap(),
                Task { name: "n1-job17-2".into(), gpu, gpu_id: Some("6".into()), threads: Some(8) }
            );
        }
        assert!(Task::read(|_| None).unwrap_err().to_string().contains("srun"));
    }
}
