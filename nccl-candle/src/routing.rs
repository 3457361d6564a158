//! `nccl::Experts` for tensors of any of its types, without gradients.

use std::sync::{Arc, Weak};

use candle_core::{DType, Result, Shape, Tensor, bail};
use nccl::cudarc::driver::{CudaSlice, CudaView};
use nccl::{Comm, ExpertShape, Received};

use crate::storage::{Lent, Number, Outcome, failed, handle, output};

/// Where one rank's tokens go. Its tensors are contiguous, and have no gradient.
pub(crate) struct Route {
    /// Its calls give the line of the dispatch.
    pub comm: Comm,
    pub shape: ExpertShape,
    pub ids: Tensor,
    pub weights: Tensor,
}

pub(crate) trait Router: Send {
    /// Gives the rows, the ids and the weights that have come.
    fn dispatch(&mut self, route: &Arc<Route>, x: &Tensor) -> Result<[Outcome; 3]>;

    fn combine(&mut self, route: &Arc<Route>, y: &Tensor) -> Result<Outcome>;
}

#[track_caller]
pub(crate) fn router(comm: &Comm, shape: ExpertShape, dtype: DType) -> Result<Box<dyn Router>> {
    match dtype {
        DType::F32 => Typed::<f32>::boxed(comm, shape),
        DType::F16 => Typed::<half::f16>::boxed(comm, shape),
        DType::BF16 => Typed::<half::bf16>::boxed(comm, shape),
        other => bail!("experts take f32, f16 or bf16, not {other:?}"),
    }
}

struct Typed<T> {
    experts: nccl::Experts<T>,
    /// That of the last dispatch.
    last: Weak<Route>,
}

impl<T: Number> Typed<T> {
    #[track_caller]
    fn boxed(comm: &Comm, shape: ExpertShape) -> Result<Box<dyn Router>> {
        let experts = comm.experts::<T>(shape).map_err(failed)?;
        Ok(Box::new(Self {
            experts,
            last: Weak::new(),
        }))
    }

    #[allow(unsafe_code)]
    fn send(
        &mut self,
        route: &Arc<Route>,
        comm: &Comm,
        x: &CudaView<'_, T>,
    ) -> Result<Received<'_, T>> {
        let (ids, weights) = (
            Lent::<u32>::new(&route.ids, comm)?,
            Lent::<f32>::new(&route.weights, comm)?,
        );
        let ids = ids.view()?;
        // SAFETY: any bits are a valid i32.
        let ids = unsafe { ids.transmute::<i32>(ids.len()) }.expect("the types have one size");
        let received = self
            .experts
            .on(comm)
            .dispatch(x, &ids, &weights.view()?)
            .map_err(failed)?;
        self.last = Arc::downgrade(route);
        Ok(received)
    }
}

impl<T: Number> Router for Typed<T> {
    #[allow(unsafe_code)]
    fn dispatch(&mut self, route: &Arc<Route>, x: &Tensor) -> Result<[Outcome; 3]> {
        let (
            comm,
            ExpertShape {
                top_k,
                hidden,
                max_tokens,
                ..
            },
        ) = (&handle(x, &route.comm), route.shape);
        let received = self.send(route, comm, &Lent::<T>::new(x, comm)?.view()?)?;
        let ids = received.ids();
        // SAFETY: any bits are a valid u32.
        let ids = unsafe { ids.transmute::<u32>(ids.len()) }.expect("the types have one size");
        let rows = comm.size() * max_tokens;
        Ok([
            copy(x, comm, &received.rows(), (rows, hidden).into())?,
            copy(x, comm, &ids, (rows, top_k).into())?,
            copy(
                x,
                comm,
                &received.weights(),
                (comm.size(), max_tokens, top_k).into(),
            )?,
        ])
    }

    fn combine(&mut self, route: &Arc<Route>, y: &Tensor) -> Result<Outcome> {
        let (comm, (tokens, hidden)) = (
            &handle(y, &route.comm),
            (route.ids.dim(0)?, route.shape.hidden),
        );
        let mut out: CudaSlice<T> = output(comm, tokens * hidden).map_err(failed)?;
        // All ranks find the same, since they make the same calls.
        if !self.last.ptr_eq(&Arc::downgrade(route)) || self.experts.on(comm).pending().is_none() {
            // Only the route matters, and not these rows.
            drop(self.send(route, comm, &out.as_view())?);
        }
        let lent = Lent::<T>::new(y, comm)?;
        let received = self
            .experts
            .on(comm)
            .pending()
            .expect("it has been dispatched");
        received.combine(&lent.view()?, &mut out).map_err(failed)?;
        Outcome::beside(y, comm, out, (tokens, hidden).into())
    }
}

/// The next dispatch overwrites what this one has brought, while a tensor does not change.
fn copy<E: Number>(
    beside: &Tensor,
    comm: &Comm,
    view: &CudaView<'_, E>,
    shape: Shape,
) -> Result<Outcome> {
    Outcome::beside(
        beside,
        comm,
        comm.stream().clone_dtod(view).map_err(failed)?,
        shape,
    )
}
