//! Modules and kernel launches. The image is ignored: a kernel's name selects its host model.

use std::sync::{Arc, Mutex};

use super::context::{self, Context};
use super::stream::resolve;
use super::{Status, answer, call, injected};
use crate::boundary::{Handle, Handles, Ptr, lock, say};
use crate::models::KERNELS;
use crate::settings::SETTINGS;
use crate::user_models::{self, Launch, Model};

struct Module {
    context: Arc<Context>,
    functions: Mutex<Vec<Handle>>,
}

static MODULES: Handles<Module> = Handles::new("module");
static FUNCTIONS: Handles<(Arc<Context>, &str, Model)> = Handles::new("function");

/// The file is ignored too, so that tests need no nvcc.
pub extern "C" fn cuModuleLoad(out: Ptr<Handle>, path: Ptr<u8>) -> Status {
    cuModuleLoadData(out, path)
}

pub extern "C" fn cuModuleLoadData(out: Ptr<Handle>, _image: Ptr<u8>) -> Status {
    answer(out, || {
        injected("cuModuleLoadData")?;
        if SETTINGS.driver_waits {
            context::current()?.synchronize()?;
        }
        Ok(MODULES.add(Module {
            context: context::current()?,
            functions: Mutex::default(),
        }))
    })
}

pub extern "C" fn cuModuleUnload(module: Handle) -> Status {
    call(|| {
        for &function in lock(&MODULES.remove(module).functions).iter() {
            FUNCTIONS.remove(function);
        }
        Ok(())
    })
}

pub extern "C" fn cuModuleGetFunction(out: Ptr<Handle>, module: Handle, name: Ptr<u8>) -> Status {
    answer(out, || {
        let (module, name) = (MODULES.get(module), name.string());
        let own = KERNELS.iter().find(|kernel| kernel.name == name);
        let own = own.map(|kernel| (kernel.name, kernel.model()));
        let Some((name, model)) = own.or_else(|| user_models::find(&name)) else {
            say(&format!(
                "the kernel {name} has no model. Give it one with `nccl_emulator::model`"
            ));
            return Err(Status::NOT_FOUND);
        };
        let function = FUNCTIONS.add((module.context.clone(), name, model));
        lock(&module.functions).push(function);
        Ok(function)
    })
}

pub extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: Handle,
    parameters: Ptr<Ptr<u8>>,
    _extra: usize,
) -> Status {
    call(|| {
        injected("cuLaunchKernel")?;
        let (function, stream) = (FUNCTIONS.get(function), resolve(stream)?);
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        if !Arc::ptr_eq(&function.0, &stream.context) {
            return Err(Status::INVALID_HANDLE);
        }
        let threads: u128 = block.map(u128::from).iter().product();
        if grid.contains(&0) || !(1..=1024).contains(&threads) {
            return Err(Status::INVALID_VALUE);
        }
        let (_, name, model) = &*function;
        crate::hooks::count_launch(name);
        let work = model(Launch {
            name,
            device: stream.device(),
            grid,
            block,
            arguments: parameters,
            uses: Vec::new(),
        });
        stream.launch(Arc::new(move |order| {
            let job = work(order);
            order.mark_kernel();
            job
        }))
    })
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
}

/// Attributes are ignored, so a kernel that may start early starts in its turn.
pub extern "C" fn cuLaunchKernelEx(
    config: Ptr<LaunchConfig>,
    function: Handle,
    parameters: Ptr<Ptr<u8>>,
    extra: usize,
) -> Status {
    let config = config.get();
    let ([a, b, c], [x, y, z]) = (config.grid, config.block);
    let (bytes, stream) = (config.shared_bytes, config.stream);
    cuLaunchKernel(function, a, b, c, x, y, z, bytes, stream, parameters, extra)
}
