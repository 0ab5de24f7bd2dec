//! One module per architecture. Each function declares a part's layers under its authors' names,
//! and returns what the part computes. Parameters that never affect the output are left out.

mod cats_v2;
mod dae_former;
mod fct;
mod lka;
mod maxvit;
mod swin;
mod unet;

use willis_study::{Architecture, NetworkSpec};

use crate::Module;
use crate::scope::Scope;

pub fn build(root: &Scope, spec: &NetworkSpec) -> Module {
    match spec.architecture {
        Architecture::Unet2d | Architecture::Unet3d => unet::build(root, spec),
        Architecture::DaeFormer => dae_former::build(root, spec),
        Architecture::Fct => fct::build(root, spec),
        Architecture::Lka => {
            lka::build(root, spec, |scope, width, kernel| scope.depthwise(width, kernel))
        }
        Architecture::DLka => {
            lka::build(root, spec, |scope, width, kernel| scope.deformable_depthwise(width, kernel))
        }
        Architecture::CatsV2 => cats_v2::build(root, spec),
    }
}
