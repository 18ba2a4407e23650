"""Reads a decoder layer's modules into its steps."""

from dataclasses import dataclass, replace

import mlx.nn as nn

from ..kernels import Attention, Clamped, DeltaRule, Norm, Projection, Routing
from .decoder_layer import DeltaSteps, Steps
from .families import Family, Sublayer, child
from .feed_forward import MLP, FeedForward, Mixture, SideBySide, WithLayerInput
from .heads import heads_of, norm_of
from .layers import TunedExperts, matrix_of, rotation_of
from .projection import Activated, Merged, Projector, Separate


class Unplannable(Exception):
    """The layer has a module that only its own code can run."""


@dataclass(frozen=True)
class Planner:
    layer: nn.Module
    family: Family
    activated: Activated
    project: Projector

    def _norm(self, name: str) -> Norm:
        return norm_of(self.layer[name], self.family)

    def _mlp(self, sublayer: Sublayer) -> MLP:
        norm, module = self._norm(sublayer.norm), child(self.layer, sublayer.module)
        assert module is not None
        post_norm = self._norm(sublayer.post_norm) if sublayer.post_norm else None
        if not sublayer.found_in(self.layer):
            return MLP(Separate(norm, [module]), None, post_norm)
        inward = self.project(norm, [module[name] for name in sublayer.inputs])
        return MLP(inward, self.activated(self.project, module[sublayer.output]), post_norm)

    def _mixture(self, experts: nn.Module, norm: Norm, router: Merged, routing: Routing) -> Mixture:
        def stack(name: str, before: Norm | None) -> Projection:
            if not isinstance(experts[name], TunedExperts):
                raise Unplannable
            return Projection(before, rotation_of(experts[name]), matrix_of(experts[name]))

        own = experts.activation
        return Mixture(
            router=router,
            routing=routing,
            gate=stack("gate_proj", norm),
            up=stack("up_proj", norm),
            function=(
                Clamped(own._alpha, own._limit)
                if hasattr(own, "_limit")
                else self.activated.activation
            ),
            down=stack("down_proj", None),
        )

    def _router(self, norm: Norm, linear: nn.Module) -> Merged:
        if not isinstance(step := self.project(norm, [linear]), Merged):
            raise Unplannable
        return step

    def _usual_mixture(self) -> Mixture:
        module = self.layer[self.family.mlp.module.partition(".")[0]]
        norm = self._norm(self.family.mlp.norm)
        chosen = getattr(module, "top_k", None) or module.num_experts_per_tok
        mixture = self._mixture(
            module.get("switch_mlp") or module.experts,
            norm,
            self._router(norm, module.get("gate") or module.router),
            Routing(chosen, among_all=not getattr(module, "norm_topk_prob", True)),
        )
        if "shared_expert" not in module:
            return mixture
        shared = self._mlp(replace(self.family.mlp, module="mlp.shared_expert"))
        return replace(mixture, shared=(shared, self._router(norm, module.shared_expert_gate)))

    def _gemma4(self) -> FeedForward:
        layer, mlp = self.layer, self._mlp(self.family.mlp)
        last = replace(self._norm("post_feedforward_layernorm"), sum_factor=layer.layer_scalar)
        has_input = layer.per_layer_input_gate is not None
        post_norm = replace(last, sum_factor=None) if has_input else last
        first: FeedForward = replace(mlp, post_norm=post_norm)
        if layer.enable_moe:
            router = layer.router
            mixture = self._mixture(
                layer.experts.switch_glu,
                self._norm("pre_feedforward_layernorm_2"),
                self._router(Norm(router.scale * router._root_size, router.eps), router.proj),
                Routing(router.config.top_k_experts, False, router.per_expert_scale),
            )
            first = SideBySide(
                mlp=replace(mlp, post_norm=self._norm("post_feedforward_layernorm_1")),
                mixture=mixture,
                mixture_norm=self._norm("post_feedforward_layernorm_2"),
                post_norm=post_norm,
            )
        if not has_input:
            return first
        return WithLayerInput(
            first=first,
            gate=self.project(None, [layer.per_layer_input_gate]),
            function=self.activated.activation,
            outward=self.project(None, [layer.per_layer_projection]),
            post_norm=replace(self._norm("post_per_layer_input_norm"), sum_factor=last.sum_factor),
        )

    def _feed_forward_of_one_token(self) -> FeedForward:
        if "layer_scalar" in self.layer:
            return self._gemma4()
        dense = self.family.mlp.found_in(self.layer) and self.family.mlp.gated
        return self._mlp(self.family.mlp) if dense else self._usual_mixture()

    def _with_attention(self, mlp: FeedForward, lends: bool = False) -> Steps:
        sublayer = self.family.attention
        module = self.layer[sublayer.module]
        inputs = [module[name] for name in sublayer.inputs if name in module]
        return Steps(
            qkv=self.project(self._norm(sublayer.norm), inputs),
            attention=Attention(
                heads=heads_of(module, self.family, self.layer._head_counts),
                scale=getattr(module, "sm_scale", None) or module.scale,
                softcap=getattr(module, "attn_logit_softcapping", None) or 0.0,
                sinks=module.get("sinks"),
                lends=lends,
            ),
            attention_out=self.project(None, [module[sublayer.output]]),
            attention_post_norm=self._norm(sublayer.post_norm) if sublayer.post_norm else None,
            parallel=getattr(self.layer, "use_parallel_residual", False),
            mlp=mlp,
        )

    def _with_delta_net(self, sublayer: Sublayer) -> DeltaSteps:
        module, norm = self.layer[sublayer.module], self._norm(sublayer.norm)
        inputs = [module[name] for name in sublayer.inputs]
        inward = [self.project(norm, inputs)]
        if not isinstance(inward[0], Merged):  # the last two have too few rows for some codecs
            inward = [self.project(norm, each) for each in (inputs[:2], inputs[2:3], inputs[3:])]
        rule = DeltaRule(
            key_heads=module.num_k_heads,
            taps=module.conv1d.weight,
            log_rates=module.A_log,
            step_biases=module.dt_bias,
            norm=Norm(module.norm.weight, module.norm.eps),
        )
        outward = self.project(None, [module[sublayer.output]])
        mlp = self._feed_forward_of_one_token()
        return DeltaSteps(inward=tuple(inward), rule=rule, outward=outward, mlp=mlp)

    def for_any_length(self) -> Steps:
        """Of a plain family."""
        return self._with_attention(self._mlp(self.family.mlp))

    def for_one_token(self, lends: bool) -> Steps | DeltaSteps:
        if "linear_attn" in self.layer:
            return self._with_delta_net(self.family.others[0])
        if self.family.plain and self.family.mlp.found_in(self.layer):
            return self.for_any_length()
        return self._with_attention(self._feed_forward_of_one_token(), lends)
