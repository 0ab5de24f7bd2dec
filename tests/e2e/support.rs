//! A scratch folder in which `willis` runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use safetensors::SafeTensors;
use serde_json::Value;
use willis_imaging::{Geometry, Grid, Scan};

/// A model that takes a few milliseconds a step.
pub const TINY: &str = "width = 4\nsize = [16, 16]\nbatch = 5\n";

pub struct Lab(tempfile::TempDir);

impl Lab {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("willis lab ").tempdir().unwrap())
    }

    /// With six small phantoms in `data`.
    pub fn with_data(layout: &str) -> Self {
        let lab = Self::new();
        lab.json(&format!("phantom data --cases 6 --layout {layout} --shape 20x24x16"));
        lab
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    /// Writes `study.toml`: fold 0 of three, for one U-Net with these further keys.
    pub fn study(&self, keys: &str) {
        self.study_of("data", "folds = 3\nrun = [0]", keys);
    }

    pub fn study_of(&self, data: &str, split: &str, keys: &str) {
        self.study_with(
            data,
            split,
            &format!("architecture = 'unet-2d'\nrecipe = 'slices'\n{keys}"),
        );
    }

    /// With one model of these keys alone.
    pub fn study_with(&self, data: &str, split: &str, keys: &str) {
        self.write(
            "study.toml",
            format!("name = 'test'\n[data]\npath = '{data}'\n[split]\n{split}\n[[model]]\n{keys}"),
        );
    }

    /// Arguments are separated by spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_willis"));
        command.args(arguments.split(' ')).current_dir(self.0.path());
        // These tests are of the CPU, also on a machine with GPUs.
        command.env("CUDA_VISIBLE_DEVICES", "").env("TMPDIR", self.0.path());
        command.env("XDG_CONFIG_HOME", self.path("config")).env_remove("MLFLOW_TRACKING_URI");
        for variable in
            ["COORDINATOR", "TOKEN", "TOKEN_FILE", "SECRET", "SECRET_FILE", "LOG_FORMAT"]
        {
            command.env_remove(format!("WILLIS_{variable}"));
        }
        command
    }

    pub fn run(&self, arguments: &str) -> Output {
        self.command(arguments).output().unwrap()
    }

    /// The stdout of a command that must succeed.
    pub fn text(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --json"))).unwrap()
    }

    /// The first run of `study.toml`.
    pub fn train(&self, store: &str, workers: usize) -> Value {
        self.json(&format!("train study.toml --store {store} --workers {workers} --threads 1"))["runs"][0].take()
    }

    /// Checks that a command fails, without a panic, with a message that has each of `words`.
    pub fn refuses(&self, arguments: &str, words: &[&str]) {
        assert_refused(&mut self.command(arguments), words);
    }

    /// Makes `link` lead to a folder whose path may hold spaces.
    pub fn link(&self, link: &str, target: impl AsRef<Path>) {
        std::os::unix::fs::symlink(target, self.path(link)).unwrap();
    }

    pub fn scan(&self, name: impl AsRef<Path>) -> Scan {
        Scan::decode(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// The volume with its third axis stored first and reversed, and the anatomy where it was.
    pub fn restored(&self, name: &str, change: impl Fn(f32) -> f32) -> Vec<u8> {
        let scan = self.scan(name);
        let [nx, ny, nz] = scan.grid().shape();
        let affine =
            scan.grid().affine().map(|[x, y, z, origin]| [-z, x, y, origin + z * (nz - 1) as f64]);
        let voxel = |i: usize| change(voxels(&scan)[i / nz + nx * ny * (nz - 1 - i % nz)]);
        let geometry = Geometry::new(Grid::new([nz, nx, ny], affine).unwrap());
        geometry.encode(&(0..nx * ny * nz).map(voxel).collect::<Vec<_>>()).unwrap()
    }

    /// Rewrites a volume's voxels as 32-bit floats.
    pub fn edit(&self, name: &str, change: impl Fn(usize, f32) -> f32) {
        let scan = self.scan(name);
        let voxels: Vec<f32> =
            voxels(&scan).iter().enumerate().map(|(i, &v)| change(i, v)).collect();
        self.write(name, scan.geometry().encode(&voxels).unwrap());
    }
}

pub fn assert_refused(command: &mut Command, words: &[&str]) {
    let (output, arguments) = (command.output().unwrap(), Vec::from_iter(command.get_args()));
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)) && !message.contains("panicked"),
        "{arguments:?}: {message}"
    );
    assert!(
        words.iter().all(|word| message.contains(word)),
        "{arguments:?}: {words:?} not in {message}"
    );
}

pub fn voxels(scan: &Scan) -> &[f32] {
    scan.frames().next().unwrap()
}

pub fn path_in(json: &Value) -> PathBuf {
    json.as_str().unwrap().into()
}

pub fn weights_file(run: &Value) -> Vec<u8> {
    std::fs::read(path_in(&run["weights"])).unwrap()
}

/// A run's tensors by name, with their shapes.
pub fn tensors(run: &Value) -> BTreeMap<String, (Vec<usize>, Vec<f32>)> {
    let file = weights_file(run);
    let values =
        |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let tensors = SafeTensors::deserialize(&file).unwrap().tensors().into_iter();
    tensors.map(|(name, tensor)| (name, (tensor.shape().into(), values(tensor.data())))).collect()
}

/// Between any two values of two runs' weights.
pub fn largest_difference(a: &Value, b: &Value) -> f32 {
    let [a, b] = [a, b].map(|run| tensors(run).into_values().flat_map(|(_, values)| values));
    a.zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

pub fn volume_dice(run: &Value, label: &str) -> f64 {
    run["dataset"][label]["volume_dice"].as_f64().unwrap()
}

/// A file of the phantoms in the ISLES layout.
pub fn isles_file(case: usize, suffix: &str) -> String {
    let (subject, session) = (format!("sub-strokecase{case:04}"), "ses-0001");
    match suffix {
        "msk" => format!("data/derivatives/{subject}/{session}/{subject}_{session}_msk.nii.gz"),
        _ => format!("data/{subject}/{session}/dwi/{subject}_{session}_{suffix}.nii.gz"),
    }
}
